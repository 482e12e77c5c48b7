// What an emulated kernel needs from scheduler.cc. It includes nothing, to be quick to compile.
#pragma once

struct Index {
  unsigned x, y, z;
};

extern Index threadIdx, blockIdx;

namespace emulator {

using Message = unsigned[6];

// Posts the lane's message, waits for the whole warp, and returns all 32.
const Message* exchange(const Message& message);
void wait_for_block();

// These two are compiled with each kernel.
extern const unsigned long arguments_size;
void run_kernel(void* const* pointers);

}  // namespace emulator
