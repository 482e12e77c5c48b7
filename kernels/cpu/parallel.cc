#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <new>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

#include "scratch.h"
#include "simd.h"

namespace portakern {
namespace {

// Waking a pool thread takes longer than a decode step's matmul does. So a helper that has run out
// of tasks watches for the next kernel's this long, before it gives its thread back to XLA.
constexpr std::chrono::microseconds kLinger{100};
constexpr double kCyclesPerThread = 10000;
// A shorter kernel takes only helpers that are watching. In a program of nothing but those, a woken
// helper costs more than it gives, and keeps a thread from XLA's own work.
constexpr double kCyclesToWake = 100000;
constexpr int kSpinsPerYield = 64;

int CurrentCore() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return -1;
#endif
}

// Linux may wake a helper on its caller's core. Since neither then sleeps, they would take turns
// there for milliseconds while another core idles.
void LeaveCore([[maybe_unused]] int core) {
#if defined(__linux__)
  cpu_set_t allowed;
  if (core < 0 || core != CurrentCore() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
#endif
}

// One caller's tasks, and the pool threads that help with them. A helper touches the tasks only
// after it has claimed one, so the caller never waits for a helper that has not started.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the counters get a cache line each
struct alignas(kCacheLine) Crew {
  std::atomic<int64_t> unclaimed{0};
  void (*call)(const void*, int64_t) = nullptr;
  const void* state = nullptr;
  int64_t count = 0;
  std::atomic<int> callers_core{-1};
  alignas(kCacheLine) std::atomic<int64_t> unfinished{0};
  std::atomic<bool> out_of_memory{false};
  alignas(kCacheLine) std::atomic<int64_t> helpers{0};  // scheduled or running
  std::atomic<bool> taken{false};

  // Returns whether there was anything to do.
  bool Drain() {
    bool worked = false;
    for (int64_t left = unclaimed.load(); left > 0; left = unclaimed.load()) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      try {
        const ScratchBytes::Scope scope;
        call(state, count - left);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
      --unfinished;
      worked = true;
    }
    return worked;
  }

  void Help() {
    using Clock = std::chrono::steady_clock;
    auto deadline = Clock::now() + kLinger;
    for (int64_t spins = 1;; ++spins) {
      // With no task waiting, the caller may have gone, and XLA's work may be on the other core.
      if (unclaimed.load() > 0) LeaveCore(callers_core.load());
      if (Drain()) deadline = Clock::now() + kLinger;
      Pause();
      if (spins % kSpinsPerYield != 0) continue;
      if (Clock::now() < deadline) {
        std::this_thread::yield();
        continue;
      }
      // A caller that has just counted this helper has scheduled no other, so look once more.
      --helpers;
      if (unclaimed.load() <= 0) return;
      ++helpers;
    }
  }
};

// Static, because a helper may start after its caller has returned.
Crew crews[16];

Crew* TakeCrew() {
  for (Crew& crew : crews) {
    if (!crew.taken.exchange(true)) return &crew;
  }
  return nullptr;
}

// XLA's pool has at least a thread for each device, which may be more than there are cores.
int64_t UsableCores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1U, std::thread::hardware_concurrency());
}

}  // namespace

Workers::Workers(int64_t pool_threads, Schedule schedule) : schedule_(std::move(schedule)) {
  static const int64_t cores = UsableCores();
  threads_ = std::clamp<int64_t>(pool_threads, 1, cores);
}

int64_t Workers::ThreadsFor(double cycles) const {
  planned_cycles_ += cycles;
  return static_cast<int64_t>(std::clamp(cycles / kCyclesPerThread, 1.0, double(threads_)));
}

void Workers::Share(int64_t threads, int64_t count, void (*call)(const void*, int64_t),
                    const void* state) const {
  Crew* crew = TakeCrew();
  if (crew == nullptr) {  // So many callers keep the cores busy already.
    for (int64_t i = 0; i < count; ++i) call(state, i);
    return;
  }
  crew->callers_core.store(CurrentCore(), std::memory_order_relaxed);
  crew->call = call;
  crew->state = state;
  crew->count = count;
  crew->unfinished = count;
  crew->unclaimed = count;
  const int64_t wanted = planned_cycles_ < kCyclesToWake ? 0 : std::min(threads, count) - 1;
  try {
    for (int64_t i = crew->helpers.load(); i < wanted; ++i) {
      ++crew->helpers;
      schedule_([crew] { crew->Help(); });
    }
  } catch (const std::bad_alloc&) {
    --crew->helpers;  // The tasks are posted, so they must be finished with the helpers there are.
  }
  crew->Drain();
  for (int64_t spins = 1; crew->unfinished.load() > 0; ++spins) {
    spins % kSpinsPerYield == 0 ? std::this_thread::yield() : Pause();
  }
  const bool out_of_memory = crew->out_of_memory.exchange(false);
  crew->taken = false;
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace portakern
