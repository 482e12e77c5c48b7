// Every instruction that the kernels need beyond plain C++. The emulator replaces this file.
//
// A "pair" is two activations in one word, the first in the low half. They are float16 if
// kIsFloat16, and otherwise bfloat16, which needs sm_80.
#pragma once

#include <constants.h>

#define INLINE __device__ __forceinline__

INLINE float as_float(u32 bits) { return __uint_as_float(bits); }

// Each of the selector's four low nibbles picks one of the eight bytes.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

// The value of the lane whose number differs from this one's in the bits `lanes`.
template <class Value>
INLINE Value shuffle_xor(Value value, int lanes) {
  return __shfl_xor_sync(~0U, value, lanes);
}

INLINE u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

INLINE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kIsFloat16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

INLINE u32 make_pair(float first, float second) {
  u32 result;
  if constexpr (!kIsFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
  } else if constexpr (__CUDA_ARCH__ >= 800) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
  } else {
    asm("{.reg .f16 low, high;"
        " cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(result)
        : "f"(first), "f"(second));
  }
  return result;
}

INLINE float from_float16(u16 bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

INLINE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// For data that is read once. It is volatile so that it is never moved above a bounds check.
INLINE uint4 load_streaming(const void* address) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

#define PORTAKERN_MMA(instructions)                             \
  asm volatile(instructions                                     \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

// c[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a0, a1: rows g and g + 8, at depths 2t and 2t + 1;  a2, a3: the same rows, 8 deeper;
//   b0: column g, at depths 2t and 2t + 1;              b1: the same column, 8 deeper;
//   c0, c1: row g, in columns 2t and 2t + 1;            c2, c3: row g + 8.
INLINE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (!kIsFloat16) {
    PORTAKERN_MMA(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};");
  } else if constexpr (__CUDA_ARCH__ >= 800) {
    PORTAKERN_MMA(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};");
  } else {
    // Turing's product is half as deep.
    PORTAKERN_MMA(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};");
    PORTAKERN_MMA(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};");
  }
}
