// The number formats' decoders. portakern/_quant describes the formats and their packing.
#pragma once

#include <array>

#include "simd.h"

namespace portakern {

// Codes come in blocks of this many rows, which take as many words as a code has bits.
constexpr int64_t kRowBlock = 32;
constexpr int kBlockQuads = kRowBlock / 4;

// One block, for a vector of columns.
struct PackedBlock {
  const uint32_t* words;
  int64_t stride;

  // Rows 4 * quad to 4 * quad + 3, a byte each. Unless kMasked, a byte's high bits may be set.
  template <int kBits, bool kMasked = true>
  PK_INLINE U32 Quad(int quad) const {
    if constexpr (!kMasked && (kBits & (kBits - 1)) == 0) return Plane<kBits>(0, quad);
    U32 codes = {};
    if constexpr (kBits & 8) codes |= Plane<8>(0, quad);
    if constexpr (kBits & 4) codes |= Plane<4>(0, quad) & 0x0f0f0f0fU;
    if constexpr (kBits & 2) codes |= Plane<2>(kBits & 4, quad) & 0x03030303U << (kBits & 4);
    if constexpr (kBits & 1) codes |= Plane<1>(kBits & 6, quad) & 0x01010101U << (kBits & 6);
    return codes;
  }

 private:
  // The plane that holds a code's bits from `below` up, moved to that place in each byte.
  template <int kWidth>
  PK_INLINE U32 Plane(int below, int quad) const {
    const U32 word = Read<U32>(words + (below + quad * kWidth / 8) * stride);
    const int shift = quad * kWidth % 8 - below;
    return shift >= 0 ? word >> shift : word << -shift;
  }
};

// Each decoder has kBits, and Level(block, row), which is a row's levels as floats. Those whose
// kBias is not 0 also have Bytes(block, quad): four rows' levels plus kBias, as unsigned bytes.

template <int kWidth>
struct IntegerCodes {
  static constexpr int kBits = kWidth, kBias = kBits == 1 ? 1 : 1 << (kBits - 1);

  PK_INLINE static U32 Bytes(PackedBlock block, int quad) {
    return block.Quad<kBits>(quad) << (kBits == 1);  // one bit stands for -1 or 1
  }

  PK_INLINE static F32 Level(PackedBlock block, int row) {
    const U32 codes = block.Quad<kBits, false>(row / 4);
    if constexpr (kBits <= 4 && kLanes == 16) {
      alignas(64) static constexpr std::array<float, 16> kLevels = Levels();
      return LookUp(kLevels.data(), codes >> 8 * (row % 4));
    } else if constexpr (kBits == 1) {
      return BitCast<F32>(BitCast<uint32_t>(-1.0F) ^ (codes << (31 - 8 * (row % 4)) & 1U << 31));
    } else {
      // Flipping a code's top bit makes it two's complement.
      const U32 top = (codes ^ kBias * 0x01010101U) << (32 - kBits - 8 * (row % 4));
      return ToFloat(BitCast<I32>(top) >> (32 - kBits));
    }
  }

 private:
  static constexpr std::array<float, 16> Levels() {
    std::array<float, 16> levels = {};
    for (int i = 0; i < 16; ++i) levels[i] = float((i % (1 << kBits) << (kBits == 1)) - kBias);
    return levels;
  }
};

template <const float* kLevels>
struct TableCodes {
  static constexpr int kBits = 4, kBias = 0;

  PK_INLINE static F32 Level(PackedBlock block, int row) {
    return LookUp(kLevels, block.Quad<4, false>(row / 4) >> 8 * (row % 4));
  }
};

template <int kExponent, int kMantissa>
struct FloatCodes {
  static constexpr int kBits = 1 + kExponent + kMantissa, kBias = 0;

  PK_INLINE static F32 Level(PackedBlock block, int row) {
    return FromTop(block.Quad<kBits>(row / 4) << (32 - kBits - 8 * (row % 4)));
  }

  // Of the code in each lane's top bits. It makes no subnormal float32, which XLA would flush.
  PK_INLINE static F32 FromTop(U32 top) {
    constexpr uint32_t kLeastNormal = (129U - (1U << (kExponent - 1))) << 23;
    constexpr uint32_t kFields = ((1U << (kBits - 1)) - 1) << (23 - kMantissa);
    const F32 normal = BitCast<F32>((top >> (8 - kExponent) & kFields) + kLeastNormal - (1U << 23));
    // A subnormal has no leading one and twice the step. For other codes this is the larger.
    const F32 subnormal = normal * 2.0F - BitCast<float>(kLeastNormal);
    return BitCast<F32>(BitCast<U32>(Min(normal, subnormal)) | (top & 1U << 31));
  }
};

alignas(64) inline constexpr float kE2M1Levels[16] = {0, 0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                      0, -0.5F, -1, -1.5F, -2, -3, -4, -6};
alignas(64) inline constexpr float kNf4Levels[16] = {
    -1.0F,         -0.696192801F, -0.525073051F, -0.394917488F, -0.284441382F, -0.18477343F,
    -0.091050036F, 0.0F,          0.0795802996F, 0.160930201F,  0.246112302F,  0.337915242F,
    0.440709829F,  0.562617004F,  0.722956836F,  1.0F};

// Numbered as in portakern/_backends/cpu/weights.py. 1 to 8 are the integers of that many bits.
// clang-format off
enum class Format : uint8_t {
  kFloats, kInt1, kInt2, kInt3, kInt4, kInt5, kInt6, kInt7, kInt8,
  kE2M1, kNf4, kE2M3, kE3M2, kE4M3, kE5M2
};
// clang-format on

// Calls `function` with the format's decoder.
template <class Function>
PK_INLINE void WithDecoder(Format format, Function function) {
  switch (format) {
    case Format::kE2M1:
      return function(TableCodes<kE2M1Levels>{});
    case Format::kNf4:
      return function(TableCodes<kNf4Levels>{});
    case Format::kE2M3:
      return function(FloatCodes<2, 3>{});
    case Format::kE3M2:
      return function(FloatCodes<3, 2>{});
    case Format::kE4M3:
      return function(FloatCodes<4, 3>{});
    case Format::kE5M2:
      return function(FloatCodes<5, 2>{});
    default:
      WithConstant<8>(static_cast<int>(format),
                      [&](auto bits) { function(IntegerCodes<decltype(bits)::value>{}); });
  }
}

}  // namespace portakern
