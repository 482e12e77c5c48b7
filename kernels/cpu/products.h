// One thread's share of a matmul: out[rows, columns] += inputs[rows, depth] * weight[depth,
// columns].
//
// `out` starts at the share's first row and column. The columns begin at a multiple of
// ColumnUnitOf(weight), and `out` has room for a whole number of those. For the two that use
// panels, whole vectors are enough. The depth begins at a multiple of kMostDepth.
#pragma once

#include "inputs.h"

namespace portakern {

constexpr int64_t kColumnUnit = 64;
inline int64_t ColumnUnitOf(const Weight& weight) {
  return std::max(kColumnUnit, weight.tile_width);
}

// A deeper product is cut into several, whose results are added up as doubles.
constexpr int64_t kMostDepth = 16384;

inline Range BlocksOf(Range depth) {
  return {depth.begin / kRowBlock, CeilDiv(depth.end, kRowBlock)};
}

// The product of the two scales alone may be too small for a float32, where the result is not.
PK_INLINE F32 Scaled(F32 dots, F32 weight_scales, const Int8Block& x) {
  return dots * weight_scales * x.scale;
}

// Int8 inputs with any number of rows, or few rows of floats.
void AddPackedProduct(const Inputs& inputs, Range rows, const Weight& weight, Range depth,
                      Range columns, Rows<float> out);

// One row of int8 inputs, if the weight takes it.
bool TakesRowProduct(const Weight& weight, Range columns);
void AddRowProduct(const Int8Block* x, const Weight& weight, Range depth, Range columns,
                   float* out);

// Few rows of floats, by a float weight.
void AddStreamedProduct(Rows<const float> x, int64_t rows, const Weight& weight, Range depth,
                        Range columns, Rows<float> out);

// Many rows of floats, by any weight, which is expanded a cache-sized panel at a time.
constexpr int64_t kPanelColumns = 128;
void PanelProduct(const Inputs& inputs, Range rows, const Weight& weight, Range depth,
                  Range columns, Rows<float> out, Into into);

// The same for inputs in levels, by a weight that has a rounding or holds integers.
void LevelProduct(const Inputs& inputs, Range rows, const Weight& weight, Range depth,
                  Range columns, Rows<float> out, Into into);

}  // namespace portakern
