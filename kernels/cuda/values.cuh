// Reading, writing and summing values.
#pragma once

#include <instructions.cuh>

constexpr Stored kActivations = kIsFloat16 ? Stored::kFloat16 : Stored::kBfloat16;

constexpr int ceil_div(int size, int unit) { return (size + unit - 1) / unit; }

INLINE int lane_number() { return static_cast<int>(threadIdx.x) % kLanes; }
INLINE int warp_number() { return static_cast<int>(threadIdx.x) / kLanes; }
INLINE int clamp(int value, int lowest, int highest) { return min(max(value, lowest), highest); }

INLINE u32 word_of(const uint4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// The value in the low bits.
template <Stored kType>
INLINE float widen(u32 bits) {
  if constexpr (kType == Stored::kFloat32) return as_float(bits);
  if constexpr (kType == Stored::kBfloat16) return as_float(bits << 16);
  if constexpr (kType == Stored::kFloat16) return from_float16(static_cast<u16>(bits));
  if constexpr (kType == Stored::kInt8) return static_cast<signed char>(bits);
  if constexpr (kType == Stored::kE8m0) return as_float(max((bits & 255) << 23, 1U << 22));
  // In a float16's fields, an e4m3 stands for 1/256 of its value.
  return 256 * from_float16(static_cast<u16>((bits & 127) << 7 | (bits & 128) << 8));
}

INLINE u16 narrow(float value) { return static_cast<u16>(make_pair(value, 0)); }

template <Stored kType>
INLINE float load_float(const void* array, i64 index) {
  if constexpr (kType == Stored::kFloat32) return static_cast<const float*>(array)[index];
  return widen<kType>(static_cast<const u16*>(array)[index]);
}

// In one access, so `index` must be a multiple of 4.
template <Stored kType>
INLINE void load_four(float (&out)[4], const void* array, i64 index) {
  if constexpr (kType == Stored::kFloat32) {
    const uint4 words = static_cast<const uint4*>(array)[index >> 2];
    for (int i = 0; i < 4; ++i) out[i] = as_float(word_of(words, i));
  } else if constexpr (kType == Stored::kBfloat16 || kType == Stored::kFloat16) {
    const uint2 words = static_cast<const uint2*>(array)[index >> 2];
    for (int i = 0; i < 4; ++i) out[i] = widen<kType>((i < 2 ? words.x : words.y) >> 16 * (i % 2));
  } else {
    const u32 word = static_cast<const u32*>(array)[index >> 2];
    for (int i = 0; i < 4; ++i) out[i] = widen<kType>(word >> 8 * i);
  }
}

template <class Value>
INLINE Value warp_sum(Value value) {
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) value += shuffle_xor(value, lanes);
  return value;
}
