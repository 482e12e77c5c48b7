// A [rows, columns] weight, as floats or as packed codes.
#pragma once

#include "buffers.h"

namespace portakern {

// Codes come in blocks of this many rows. portakern/_quant/layout.py describes the packing.
constexpr int64_t kRowBlock = 32;

struct Weight {
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;  // it is stored as [columns, rows]

  Floats floats;
  int64_t stride = 0;  // between stored rows of floats

  int64_t bits = 0;  // 0 for floats
  const uint32_t* codes = nullptr;
  const BFloat16* scales = nullptr;
  int64_t tile_width = 0;
  int64_t group_size = 0;  // a multiple of kRowBlock

  static Weight Of(Matrix matrix, int64_t rows, int64_t columns) {
    return {rows, columns, matrix.transposed, matrix.floats, matrix.stride};
  }

  bool IsQuantized() const { return bits != 0; }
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
      other.codes = CodesOf(index * RoundUp(StoredColumns(), tile_width));
      other.scales = ScalesOf(index * RoundUp(StoredColumns(), tile_width));
    } else {
      other.floats = floats.From(index * rows * columns);
    }
    return other;
  }

  // Where a stored column's words and scales begin. The next of each is tile_width further on.
  const uint32_t* CodesOf(int64_t column) const { return codes + Start(column, Blocks() * bits); }
  const BFloat16* ScalesOf(int64_t column) const { return scales + Start(column, Groups()); }

  // Calls `function` with the width of a code as a compile-time constant.
  template <class Function>
  PK_INLINE void WithBits(Function function) const {
    bits == 4 ? function(std::integral_constant<int, 4>{})
              : function(std::integral_constant<int, 8>{});
  }

 private:
  int64_t Start(int64_t column, int64_t per_column) const {
    const int64_t lane = column & (tile_width - 1);
    return (column - lane) * per_column + lane;
  }
};

// Rows 4 * quad to 4 * quad + 3 of a word's, a byte each.
template <int kBits>
PK_INLINE U32 QuadOf(U32 word, int quad) {
  return word >> (kBits * quad) & ((1U << kBits) - 1) * 0x01010101U;
}

// The signed level of one of a word's rows.
template <int kBits>
PK_INLINE F32 LevelOf(U32 word, int row) {
  // Flipping each code's top bit makes it two's complement.
  const U32 flipped = word ^ (0xffffffffU / ((1U << kBits) - 1) << (kBits - 1));
  const int position = 8 * (row % 4) + kBits * (row / 4);
  return ToFloat(BitCast<I32>(flipped << (32 - kBits - position)) >> (32 - kBits));
}

}  // namespace portakern
