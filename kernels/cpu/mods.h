// The functions that an attention call applies to each logit: the user's, and the bias.
#pragma once

#include "gemm.h"
#include "logits.h"

namespace portakern {

// A program that is absent is empty. They share the operands.
struct Mods {
  // The numbers of the programs' inputs.
  enum Input : uint8_t { kScores, kCotangents, kInputs };

  std::vector<Operand> operands;
  Program score;           // the new scores
  Program score_gradient;  // the old scores' gradient; it also adds to the operands'
  Program mask;            // whether a key is seen
  Program dropout;         // the factor of a weight

  // The result lasts until this thread next calls it. `sums` has an entry for each operand.
  TileView Run(const Program& program, const LogitTile& tile, const TileView* inputs = nullptr,
               const OperandSums* sums = nullptr) const;
};

// Stores combine(old values, new ones) in each of a tile's vectors.
template <class Combine>
PK_INLINE void Update(Rows<float> to, TileShape shape, TileView values, Combine combine) {
  for (int64_t row = 0; row < shape.height; ++row) {
    for (int64_t lane = 0; lane < shape.width; lane += kLanes) {
      Store(to[row] + lane, combine(Load(to[row] + lane), values.At(row, lane)));
    }
  }
}

inline void Assign(Rows<float> to, TileShape shape, TileView values) {
  if (values.data != to.data) Update(to, shape, values, [](F32, F32 value) { return value; });
}

inline void HideUnseen(Rows<float> logits, TileShape shape, TileView seen) {
  Update(logits, shape, seen,
         [](F32 logit, F32 mask) { return BitCast<I32>(mask) < 0 ? logit : Splat(-kInfinity); });
}

}  // namespace portakern
