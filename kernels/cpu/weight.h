// A [rows, columns] weight, as floats or as packed codes.
#pragma once

#include "buffers.h"
#include "codes.h"
#include "gemm.h"
#include "levels.h"

namespace portakern {

// Groups of rows are multiples of this.
constexpr int64_t kHalfBlock = kRowBlock / 2;
constexpr int64_t kUnitRows = 256;

// A number for each group of each column: [tiles, groups, tile width].
struct GroupValues {
  enum class Type : uint8_t { kBFloat16, kFloat16, kFloat32, kE8M0, kE4M3, kInt8 };

  const void* data = nullptr;
  Type type = Type::kBFloat16;
};

struct Weight {
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;  // it is stored as [columns, rows]

  Floats floats;
  int64_t stride = 0;  // between stored rows of floats

  Format format = Format::kFloats;
  int64_t bits = 0;
  const uint32_t* codes = nullptr;
  int64_t tile_width = 0;
  int64_t group_size = 0;  // a multiple of kHalfBlock
  GroupValues scales{};
  GroupValues shifts{};                 // none, zero points if they are int8, or else offsets
  const float* outer_scales = nullptr;  // none, or one a column
  // None, or one for each kUnitRows of a column. The scales and the shifts are then multiples of
  // these, and a shift is the value of code 0.
  const Float16 *scale_units = nullptr, *offset_units = nullptr;
  bool batch_invariant = false;  // a row's result must not depend on how many rows come with it
  int64_t first_column = 0;      // in a stack of weights, which share the arrays above
  Rounding rounding{};           // of a float weight and of its inputs, for a product in int8

  static Weight Of(Matrix matrix, int64_t rows, int64_t columns, Rounding rounding = {}) {
    Weight weight{rows, columns, matrix.transposed, matrix.floats, matrix.stride};
    weight.rounding = rounding;
    return weight;
  }

  void SetFormat(Format value) {
    format = value;
    WithDecoder(format, [&](auto decoder) { bits = decoder.kBits; });
  }

  bool IsQuantized() const { return format != Format::kFloats; }
  bool HasShifts() const { return shifts.data != nullptr; }
  bool TakesInt8() const {
    return IsQuantized() && format <= Format::kInt8 && !transposed && group_size % kRowBlock == 0;
  }
  bool TakesPairs() const {
    return !IsQuantized() && !rounding && floats.type == FloatType::kBFloat16 && HasPairDot();
  }
  int64_t StoredRows() const { return transposed ? columns : rows; }
  int64_t StoredColumns() const { return transposed ? rows : columns; }
  int64_t Blocks() const { return CeilDiv(StoredRows(), kRowBlock); }
  int64_t Groups() const { return CeilDiv(StoredRows(), group_size); }

  double Bytes() const {
    return double(rows) * double(columns) * double(bits ? bits : 8 * floats.ElementBytes()) / 8;
  }

  Weight Transposed() const {
    Weight other = *this;
    std::swap(other.rows, other.columns);
    other.transposed = !transposed;
    return other;
  }

  // Of a stack of weights that begins with this one.
  Weight Expert(int64_t index) const {
    Weight other = *this;
    if (IsQuantized()) {
      other.first_column = index * RoundUp(StoredColumns(), tile_width);
    } else {
      other.floats = floats.From(index * rows * columns);
    }
    return other;
  }

  PackedBlock BlockAt(int64_t block, int64_t column) const {
    return {codes + Start(column, Blocks() * bits) + block * bits * tile_width, tile_width};
  }

  // A level q stands for q * scale + offset. This writes those for each `run` of the stored rows,
  // which must not straddle groups, in whole vectors of stored columns. Offsets are written only
  // if the weight has shifts.
  void DecodeGroups(Range stored_rows, int64_t run, Range stored_columns, Rows<float> to_scales,
                    Rows<float> to_offsets) const;

  // Where a stored column begins, in an array with `per_column` elements for each. Its next element
  // is tile_width further on.
  int64_t Start(int64_t column, int64_t per_column) const {
    const int64_t lane = column & (tile_width - 1);
    return (first_column + column - lane) * per_column + lane;
  }
};

}  // namespace portakern
