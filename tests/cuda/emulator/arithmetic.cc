#include "arithmetic.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

namespace emulator {
namespace {

unsigned narrow(float x, bool is_float16) {
  if (is_float16) return std::bit_cast<uint16_t>(static_cast<_Float16>(x));
  const auto bits = std::bit_cast<unsigned>(x);
  return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// A table, since not every processor converts in one instruction.
float from_float16(unsigned bits) {
  static const std::vector<float> values = [] {
    std::vector<float> all(1 << 16);
    for (unsigned i = 0; i < all.size(); ++i) {
      all[i] = static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(i)));
    }
    return all;
  }();
  return values[bits];
}

}  // namespace

float half_of(unsigned pair, int half, bool is_float16) {
  const unsigned bits = pair >> 16 * half & 0xFFFF;
  return is_float16 ? from_float16(bits) : std::bit_cast<float>(bits << 16);
}

unsigned make_pair(float first, float second, bool is_float16) {
  return narrow(first, is_float16) | narrow(second, is_float16) << 16;
}

unsigned fma_pair(unsigned a, unsigned b, unsigned c, bool is_float16) {
  const auto in = [=](int half) {
    return std::fma(half_of(a, half, is_float16), half_of(b, half, is_float16),
                    half_of(c, half, is_float16));
  };
  return make_pair(in(0), in(1), is_float16);
}

unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

// The fragments are those of PTX's mma.m16n8k16.
void mma(float (&c)[4], const Message& fragments, bool is_float16) {
  const Message* lanes = exchange(fragments);
  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const unsigned column = 2 * t + i % 2;
    for (int k = 0; k < 16; ++k) {
      const unsigned a = lanes[4 * g + k % 8 / 2][i / 2 + k / 8 * 2];
      const unsigned b = lanes[4 * column + k % 8 / 2][4 + k / 8];
      c[i] += half_of(a, k % 2, is_float16) * half_of(b, k % 2, is_float16);
    }
  }
}

}  // namespace emulator
