// Reads keys and values from a paged cache. A dense cache has one page for each sequence.
//
// kCache is the activations' type, int8 or e4m3. The last two have a float32 scale for each token
// and head.
#pragma once

#include <levels.cuh>

constexpr bool kIsCacheScaled = kCache != kActivations;
constexpr int kStepKeys = 16;  // in a table, a page holds a multiple of this

// Eight neighbouring elements of a head, or zeros for those past its end.
template <Stored kType, int kHeadSize>
struct Eight {
  uint4 raw = {};

  // `head` counts through the whole array.
  INLINE void load(const void* array, i64 head, int element) {
    if (kHeadSize % 64 != 0 && element >= kHeadSize) return;
    const i64 index = head * (kHeadSize / 8) + element / 8;
    if constexpr (kType == kActivations) {
      raw = load_streaming(&static_cast<const uint4*>(array)[index]);
    } else {
      const uint2 bytes = static_cast<const uint2*>(array)[index];
      raw.x = bytes.x, raw.y = bytes.y;
    }
  }

  INLINE u32 pair(int i) const {
    if constexpr (kType == kActivations) return word_of(raw, i);
    const u32 codes = permute_bytes(word_of(raw, i / 2), 0, i % 2 ? 0x4342 : 0x4140);
    if constexpr (kType == Stored::kE4m3) return minifloat_levels<8, 4>(codes);
    return integer_levels<8, false>(codes ^ 0x80 * kBoth, integer_addend<8>(0));
  }
};

// Where a sequence's key is, in tokens from the start of the cache. Page numbers are clamped.
INLINE i64 token_of(const int* table, int sequence, int key) {
  if constexpr (!kIsPaged) return i64{sequence} * kPageSize + key;
  const int entry = table[sequence * kPagesEach + min(key / kPageSize, kPagesEach - 1)];
  return i64{clamp(entry, 0, kPages - 1)} * kPageSize + key % kPageSize;
}
