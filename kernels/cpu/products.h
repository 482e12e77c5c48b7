// One thread's share of a matmul: out[rows, columns] += inputs[rows] * weight[:, columns].
//
// `out` starts at the share's first row and column. The columns begin at a multiple of
// ColumnUnitOf(weight), and `out` has room for a whole number of those. For AddPanelProduct,
// whole vectors are enough.
#pragma once

#include "inputs.h"

namespace portakern {

constexpr int64_t kColumnUnit = 64;
inline int64_t ColumnUnitOf(const Weight& weight) {
  return std::max(kColumnUnit, weight.tile_width);
}

// With no more rows than this, the time goes in reading the weight, so it is decoded in registers.
constexpr int kFewRows = 4;

// Int8 inputs with any number of rows, or few rows of floats.
void AddPackedProduct(const Inputs& inputs, Range rows, const Weight& weight, Range columns,
                      Rows<float> out);

// One row of int8 inputs, if the weight takes it.
bool TakesRowProduct(const Weight& weight, Range columns);
void AddRowProduct(const Int8Block* x, const Weight& weight, Range columns, float* out);

// Few rows of floats, by a float weight.
void AddStreamedProduct(Rows<const float> x, int64_t rows, const Weight& weight, Range columns,
                        Rows<float> out);

// Many rows of floats, by any weight, which is expanded a cache-sized panel at a time.
void AddPanelProduct(Rows<const float> x, int64_t rows, const Weight& weight, Range columns,
                     Rows<float> out);

}  // namespace portakern
