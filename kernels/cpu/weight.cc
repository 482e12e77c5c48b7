#include "weight.h"

namespace portakern {
namespace {

enum class E8M0 : uint8_t {};
enum class E4M3 : uint8_t {};

PK_INLINE F32 Load(const E4M3* from) {
  return FloatCodes<4, 3>::FromTop(BitCast<U32>(LoadBytes(from)) << 24);
}
PK_INLINE F32 Load(const E8M0* from) {
  return BitCast<F32>(Max((LoadBytes(from) & 0xff) << 23, Splat(1 << 22)));
}
using portakern::Load;

template <class Function>
PK_INLINE void Visit(GroupValues values, Function function) {
  switch (values.type) {
    case GroupValues::Type::kBFloat16:
      return function(static_cast<const BFloat16*>(values.data));
    case GroupValues::Type::kFloat16:
      return function(static_cast<const Float16*>(values.data));
    case GroupValues::Type::kFloat32:
      return function(static_cast<const float*>(values.data));
    case GroupValues::Type::kE8M0:
      return function(static_cast<const E8M0*>(values.data));
    case GroupValues::Type::kE4M3:
      return function(static_cast<const E4M3*>(values.data));
    case GroupValues::Type::kInt8:
      return function(static_cast<const int8_t*>(values.data));
  }
}

// Scales are few, so their prefetches must reach further than the codes' do to be in time.
constexpr int64_t kSlabsAhead = 3;

void Decode(const Weight& weight, GroupValues values, Range rows, int64_t run, Range columns,
            Rows<float> to) {
  const int64_t groups = weight.Groups(), size = weight.group_size, width = weight.tile_width;
  const int64_t first = rows.begin / size, ahead = kSlabsAhead * CeilDiv(rows.size(), size) * width;
  const int64_t first_end = (first + 1) * size;
  Visit(values, [&](const auto* data) {
    for (int64_t n = 0; n < columns.size(); n += kLanes) {
      const auto* from = data + weight.Start(columns.begin + n, groups) + first * width;
      int64_t group_end = first_end;
      float* out = to.data + n;
      for (int64_t row = rows.begin; row < rows.end; row += run, out += to.stride) {
        // The rows that pad the last block may lie past the last group.
        if (row >= group_end && group_end < groups * size) {
          group_end += size;
          from += width;
        }
        Prefetch(from, ahead * int64_t{sizeof *from});
        Store(out, Load(from));
      }
    }
  });
}

void MultiplyByUnits(const Weight& weight, Range rows, int64_t run, Range columns,
                     Rows<float> scales, Rows<float> offsets) {
  const int64_t count = weight.StoredRows() / kUnitRows, width = weight.tile_width;
  const auto middle = static_cast<float>(1 << (weight.bits - 1));
  for (int64_t n = 0; n < columns.size(); n += kLanes) {
    const int64_t start = weight.Start(columns.begin + n, count);
    for (int64_t i = 0; i * run < rows.size(); ++i) {
      const int64_t at = start + (rows.begin + i * run) / kUnitRows * width;
      const F32 scale = Load(scales[i] + n) * Load(weight.scale_units + at);
      Store(scales[i] + n, scale);
      if (!weight.offset_units) continue;
      Store(offsets[i] + n, Load(offsets[i] + n) * Load(weight.offset_units + at) + scale * middle);
    }
  }
}

}  // namespace

void Weight::DecodeGroups(Range stored_rows, int64_t run, Range stored_columns,
                          Rows<float> to_scales, Rows<float> to_offsets) const {
  Decode(*this, scales, stored_rows, run, stored_columns, to_scales);
  if (HasShifts()) Decode(*this, shifts, stored_rows, run, stored_columns, to_offsets);
  if (scale_units) {
    return MultiplyByUnits(*this, stored_rows, run, stored_columns, to_scales, to_offsets);
  }
  const bool zero_points = HasShifts() && shifts.type == GroupValues::Type::kInt8;
  if (!zero_points && !outer_scales) return;
  for (int64_t i = 0; i * run < stored_rows.size(); ++i) {
    for (int64_t n = 0; n < stored_columns.size(); n += kLanes) {
      F32 scale = Load(to_scales[i] + n);
      if (outer_scales) scale *= Load(outer_scales + first_column + stored_columns.begin + n);
      Store(to_scales[i] + n, scale);
      if (zero_points) Store(to_offsets[i] + n, -scale * Load(to_offsets[i] + n));
    }
  }
}

}  // namespace portakern
