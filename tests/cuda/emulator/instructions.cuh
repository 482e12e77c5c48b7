// kernels/cuda/instructions.cuh, and what CUDA declares by itself, for a host compiler.
#pragma once

#include <constants.h>

#include "arithmetic.h"

#define INLINE inline
// NOLINTBEGIN(bugprone-reserved-identifier)
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __shared__ static
inline void __syncthreads() { emulator::wait_for_block(); }
// NOLINTEND(bugprone-reserved-identifier)

struct alignas(16) uint4 {  // NOLINT(readability-identifier-naming)
  u32 x, y, z, w;
};
struct alignas(8) uint2 {  // NOLINT(readability-identifier-naming)
  u32 x, y;
};

template <class Value>
Value min(Value a, Value b) {
  return a < b ? a : b;
}

template <class Value>
Value max(Value a, Value b) {
  return a < b ? b : a;
}

extern "C" {
float erfcf(float), expf(float), fmaxf(float, float), log2f(float), logf(float), tanhf(float);
}

inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

inline void sincospif(float x, float* sine, float* cosine) {
  constexpr double kPi = 3.141592653589793;
  *sine = static_cast<float>(__builtin_sin(kPi * x));
  *cosine = static_cast<float>(__builtin_cos(kPi * x));
}

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float from_float16(u16 bits) { return emulator::half_of(bits, 0, true); }
inline u32 and_or(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }
inline uint4 load_streaming(const void* address) { return *static_cast<const uint4*>(address); }
inline u32 make_pair(float first, float second) {
  return emulator::make_pair(first, second, kIsFloat16);
}
inline u32 fma_pair(u32 a, u32 b, u32 c) { return emulator::fma_pair(a, b, c, kIsFloat16); }
using emulator::permute_bytes;

template <class Value>
Value shuffle_xor(Value value, int lanes) {
  const emulator::Message* all = emulator::exchange({__builtin_bit_cast(u32, value)});
  return __builtin_bit_cast(Value, all[threadIdx.x % kLanes ^ lanes][0]);
}

inline void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  emulator::mma(c, {a0, a1, a2, a3, b0, b1}, kIsFloat16);
}
