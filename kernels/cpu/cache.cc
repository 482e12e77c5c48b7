#include "cache.h"

#include <cmath>

namespace portakern {
namespace {

// The nearest e4m3, ties to even, of values up to 448, as a signed byte.
I32 Float8Codes(F32 levels) {
  const F32 magnitude = Abs(levels);
  const U32 bits = BitCast<U32>(magnitude);
  const I32 normal = BitCast<I32>((bits - (120U << 23) + 0x7ffffU + (bits >> 20 & 1U)) >> 20);
  const I32 code = magnitude < 0x1p-6F ? RoundToInt(magnitude * 0x1p9F) : normal;
  return BitCast<I32>(levels) < 0 ? code - 128 : code;
}

// Returns the scale. `vector` is padded with zeros.
float Encode(const float* vector, int64_t size, Stored type, int8_t* codes) {
  // As integers, the magnitudes keep their order, and NaN comes last.
  I32 peak = {};
  for (int64_t i = 0; i < size; i += kLanes) peak = Max(peak, BitCast<I32>(Abs(Load(vector + i))));
  const float largest = type == Stored::kInt8 ? 127 : 448;
  const float scale = BitCast<float>(MaxLane(peak)) * (1 / largest);
  for (int64_t i = 0; i < size; i += kLanes) {
    F32 levels = scale > 0 && std::isfinite(scale) ? Load(vector + i) / scale : F32{};
    levels = Min(Max(levels, Splat(-largest)), Splat(largest));
    int8_t bytes[kLanes];
    StoreBytes(bytes, type == Stored::kInt8 ? RoundToInt(levels) : Float8Codes(levels));
    std::copy_n(bytes, std::min(kLanes, size - i), codes + i);
  }
  return scale;
}

void WriteToken(const Cache& cache, CacheSide side, int64_t place, Floats from, int64_t row) {
  thread_local Scratch<float> scratch;
  float* vector = scratch.Reserve(RoundUp(side.size, kLanes));
  for (int64_t head = 0; head < cache.heads; ++head) {
    const int64_t index = place * cache.heads + head;
    from.Read((row * cache.heads + head) * side.size, side.size, vector);
    if (cache.HasCodes()) {
      int8_t* codes = static_cast<int8_t*>(side.data) + index * side.size;
      side.scales[index] = Encode(vector, side.size, cache.type, codes);
    } else {
      cache.FloatsOf(side).Write(index * side.size, side.size, vector);
    }
  }
}

}  // namespace

void WriteCache(const Cache& cache, const PackedBatch& batch, Floats key, Floats value) {
  for (int64_t b = 0; b < static_cast<int64_t>(batch.rows.size()); ++b) {
    const Range rows = batch.rows[b];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t position = batch.offsets[b] + row - rows.begin;
      if (position < 0 || position >= cache.entries * cache.page_size) continue;
      const int64_t page = cache.PageOf(b, position);
      if (page < 0 || page >= cache.pages) continue;
      const int64_t place = page * cache.page_size + position % cache.page_size;
      WriteToken(cache, cache.keys, place, key, row);
      WriteToken(cache, cache.values, place, value, row);
    }
  }
}

}  // namespace portakern
