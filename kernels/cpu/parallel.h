// Shares tasks between the calling thread and XLA's own pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace portakern {

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers(int64_t pool_threads, Schedule schedule);

  // For work that is already one task among others.
  static Workers Alone() { return {1, nullptr}; }

  // How many threads to cut work of about `cycles` processor cycles for. It does not depend on
  // which of them are awake, so no result does. Only the kernel's own thread may ask.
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

  // As Run, but each thread goes through a run of neighbouring tasks before it helps with another
  // run. What a task prefetches past its end then serves the next.
  template <class Task>
  void RunNeighbours(int64_t threads, int64_t count, const Task& task) const {
    constexpr int64_t kMostRuns = 64;
    struct alignas(64) Cursor {
      std::atomic<int64_t> next;
    } cursors[kMostRuns];
    const int64_t runs = std::min({threads, count, kMostRuns});
    const auto start = [&](int64_t run) { return (count * run + runs - 1) / runs; };
    for (int64_t run = 0; run < runs; ++run) {
      cursors[run].next.store(start(run), std::memory_order_relaxed);
    }
    Run(threads, std::min(threads, count), [&](int64_t own) {
      for (int64_t offset = 0; offset < runs; ++offset) {
        const int64_t run = (own + offset) % runs, end = start(run + 1);
        for (int64_t i = cursors[run].next++; i < end; i = cursors[run].next++) task(i);
      }
    });
  }

 private:
  void Share(int64_t threads, int64_t count, void (*call)(const void*, int64_t),
             const void* state) const;

  int64_t threads_;
  Schedule schedule_;
  mutable double planned_cycles_ = 0;  // all that this kernel has asked threads for
};

}  // namespace portakern
