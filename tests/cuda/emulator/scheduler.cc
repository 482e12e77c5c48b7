// Runs one launch of a CUDA kernel on the CPU. Each thread of a block is a fiber.
//
// Usage: emulator forward|backward THREADS X Y Z FILE...
// Each file holds one buffer and is written back, and "null" stands for none. A warp runs until it
// reaches a barrier of the block, so it gets as far ahead of the next as a GPU would ever let it.
// Blocks, warps and lanes take their turns in the given order.
//
// Build this file without the sanitizers, which cannot follow its jumps between stacks. Their
// malloc still guards each buffer.
#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

Index threadIdx, blockIdx;

namespace emulator {
namespace {

constexpr unsigned kLanes = 32;
constexpr size_t kStackBytes = 1 << 18;

enum class State { kReady, kAtWarpBarrier, kAtBlockBarrier, kEnded };

struct Fiber {
  void* place[5] = {};
  State state = State::kEnded;
};

void* scheduler_place[5];
std::vector<Fiber> fibers;
std::vector<void*> pointers;
Message posted[kLanes], delivered[kLanes];

// Unlike swapcontext, these builtins make no system call. They restore no register, so a caller
// must assume no more of these functions than the calling convention says.
[[noreturn, gnu::noinline, gnu::noipa]] void jump(void** place) { __builtin_longjmp(place, 1); }

[[gnu::noinline, gnu::noipa]] void switch_to(void** place, void** own) {
  if (__builtin_setjmp(own) == 0) jump(place);
}

void pause(State state) {
  fibers[threadIdx.x].state = state;
  switch_to(scheduler_place, fibers[threadIdx.x].place);
}

[[noreturn]] void serve() {
  for (;;) {
    pause(State::kEnded);
    run_kernel(pointers.data());
  }
}

[[gnu::noinline, gnu::noipa]] void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = std::malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  if (__builtin_setjmp(scheduler_place) == 0) setcontext(&context);
}

[[noreturn]] void fail(const char* problem) {
  std::fprintf(stderr, "%s\n", problem);
  std::_Exit(1);
}

bool is_backward;

unsigned in_turn(unsigned i, unsigned count) { return is_backward ? count - 1 - i : i; }

void run_warp(unsigned first) {
  for (;;) {
    unsigned waiting = 0;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      threadIdx.x = first + in_turn(lane, kLanes);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.state != State::kEnded) switch_to(fiber.place, scheduler_place);
      waiting += fiber.state == State::kAtWarpBarrier;
    }
    if (waiting == 0) return;
    if (waiting < kLanes) fail("only part of a warp reached a shuffle or an mma");
    std::memcpy(delivered, posted, sizeof posted);
  }
}

void run_block() {
  const auto warps = static_cast<unsigned>(fibers.size() / kLanes);
  for (Fiber& fiber : fibers) fiber.state = State::kReady;
  for (;;) {
    for (unsigned warp = 0; warp < warps; ++warp) run_warp(in_turn(warp, warps) * kLanes);
    const auto has_ended = [](const Fiber& fiber) { return fiber.state == State::kEnded; };
    if (std::all_of(fibers.begin(), fibers.end(), has_ended)) return;
    if (std::any_of(fibers.begin(), fibers.end(), has_ended)) {
      fail("only part of a block reached a barrier");
    }
  }
}

}  // namespace

const Message* exchange(const Message& message) {
  std::memcpy(posted[threadIdx.x % kLanes], message, sizeof message);
  pause(State::kAtWarpBarrier);
  return delivered;
}

void wait_for_block() { pause(State::kAtBlockBarrier); }

}  // namespace emulator

int main(int count, char** words) try {
  using namespace emulator;
  is_backward = std::string(words[1]) == "backward";
  const auto number = [&](int i) { return static_cast<unsigned>(std::stoul(words[i])); };
  const unsigned threads = number(2);
  const Index grid = {number(3), number(4), number(5)};
  const std::vector<std::string> paths(words + 6, words + count);
  if (threads % kLanes || threads > 1024 || std::max(grid.y, grid.z) > 65535) {
    fail("the block or the grid has a size that CUDA refuses");
  }
  if (paths.size() * sizeof(void*) != arguments_size) fail("the kernel takes other arguments");

  std::vector<std::vector<char>> buffers;
  for (const std::string& path : paths) {
    auto& buffer = buffers.emplace_back(path == "null" ? 0 : std::filesystem::file_size(path));
    std::ifstream(path, std::ios::binary).read(buffer.data(), std::ssize(buffer));
    pointers.push_back(buffer.data());
  }
  fibers.resize(threads);
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) start_fiber();
  const unsigned blocks = grid.x * grid.y * grid.z;
  for (unsigned i = 0; i < blocks; ++i) {
    const unsigned block = in_turn(i, blocks);
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    run_block();
  }
  for (size_t i = 0; i < paths.size(); ++i) {
    if (buffers[i].empty()) continue;
    std::ofstream(paths[i], std::ios::binary).write(buffers[i].data(), std::ssize(buffers[i]));
  }
  return 0;
} catch (const std::exception& error) {
  emulator::fail(error.what());
}
