// A cache of keys and values in pages. A dense one has a page for each sequence.
#pragma once

#include <vector>

#include "buffers.h"

namespace portakern {

enum class Int8 : int8_t {};
enum class Float8 : uint8_t {};  // e4m3
enum class Stored { kFloat32, kBFloat16, kFloat16, kInt8, kFloat8 };

PK_INLINE F32 Load(const Int8* from) { return ToFloat(LoadBytes(from)); }

// Gives the values divided by kFloat8Step: read as float16, the bits have that much more bias.
constexpr float kFloat8Step = 256;
PK_INLINE F32 Load(const Float8* from) {
  const Halves bits = LoadBytesAsHalves(from) << 7 & 0xbf80U;
  return Load(reinterpret_cast<const Float16*>(&bits));
}

// The keys or the values: [places, heads, size]. Codes have scales [places, heads].
struct CacheSide {
  void* data = nullptr;
  float* scales = nullptr;
  int64_t size = 0;
};

struct Cache {
  Stored type = Stored::kFloat32;
  CacheSide keys, values;
  int64_t pages = 0, page_size = 0, heads = 0;
  const int32_t* table = nullptr;  // [sequences, entries]; null if the cache is dense
  int64_t entries = 1;

  // Calls `function` with a pointer of the side's own type.
  template <class Function>
  PK_INLINE void Visit(CacheSide side, Function function) const {
    if (type == Stored::kInt8) return function(static_cast<Int8*>(side.data));
    if (type == Stored::kFloat8) return function(static_cast<Float8*>(side.data));
    FloatsOf(side).Visit(function);
  }

  bool HasCodes() const { return type == Stored::kInt8 || type == Stored::kFloat8; }
  Floats FloatsOf(CacheSide side) const {
    if (type == Stored::kFloat32) return {side.data, FloatType::kFloat32};
    return {side.data, type == Stored::kBFloat16 ? FloatType::kBFloat16 : FloatType::kFloat16};
  }
  int64_t ElementBytes() const { return HasCodes() ? 1 : FloatsOf(keys).ElementBytes(); }

  // Page numbers are data, so this may be out of range. The position must be within the table.
  int64_t PageOf(int64_t b, int64_t position) const {
    return table ? table[b * entries + position / page_size] : b;
  }

  // Calls function(positions, place of the first) for each page that holds some of the positions.
  template <class Function>
  PK_INLINE void ForEachPage(int64_t b, Range positions, Function function) const {
    for (int64_t begin = positions.begin; begin < positions.end;) {
      const int64_t within = begin % page_size;
      const int64_t end = std::min(begin - within + page_size, positions.end);
      const int64_t page = std::clamp<int64_t>(PageOf(b, begin), 0, pages - 1);
      function(Range{begin, end}, page * page_size + within);
      begin = end;
    }
  }
};

static_assert(int(Stored::kFloat32) == int(FloatType::kFloat32) &&
              int(Stored::kBFloat16) == int(FloatType::kBFloat16) &&
              int(Stored::kFloat16) == int(FloatType::kFloat16));

// The new tokens of one sequence after another.
struct PackedBatch {
  std::vector<Range> rows;       // of each sequence
  std::vector<int32_t> offsets;  // the position of each sequence's first row; it may be negative
};

// `key` and `value` are [rows, heads, size].
void WriteCache(const Cache& cache, const PackedBatch& batch, Floats key, Floats value);

}  // namespace portakern
