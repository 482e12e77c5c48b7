// The GPU's instructions on pairs of 16-bit floats, which are bfloat16 unless `is_float16`.
#pragma once

#include "scheduler.h"

namespace emulator {

float half_of(unsigned pair, int half, bool is_float16);
unsigned make_pair(float first, float second, bool is_float16);
unsigned fma_pair(unsigned a, unsigned b, unsigned c, bool is_float16);
unsigned permute_bytes(unsigned low, unsigned high, unsigned selector);
// `fragments` is a0 to a3, b0 and b1.
void mma(float (&c)[4], const Message& fragments, bool is_float16);

}  // namespace emulator
