// Shares tasks between the calling thread and XLA's own pool.
#pragma once

#include <cstdint>
#include <functional>

namespace portakern {

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers(int64_t pool_threads, Schedule schedule);

  // For work that is already one task among others.
  static Workers Alone() { return {1, nullptr}; }

  // How many threads are worth using on work of about `cycles` processor cycles.
  int64_t ThreadsFor(double cycles) const;

  // Runs task(0) to task(count - 1), begun in that order, on at most about `threads` threads.
  // Throws std::bad_alloc if a task does.
  template <class Task>
  void Run(int64_t threads, int64_t count, const Task& task) const {
    if (threads <= 1 || count <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    const auto call = [](const void* state, int64_t i) { (*static_cast<const Task*>(state))(i); };
    Share(threads, count, call, &task);
  }

 private:
  void Share(int64_t threads, int64_t count, void (*call)(const void*, int64_t),
             const void* state) const;

  int64_t threads_;
  Schedule schedule_;
};

}  // namespace portakern
