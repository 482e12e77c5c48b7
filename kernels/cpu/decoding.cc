#include "decoding.h"

#include "norm.h"

namespace portakern {

Matrix Normed(const Workers& workers, Matrix x, int64_t rows, Floats scale, float epsilon,
              Scratch<float>& scratch) {
  const Floats normed{scratch.Reserve(rows * x.stride), x.floats.type};
  Normalise(workers, {x.floats, rows, x.stride, scale, {}, epsilon}, normed);
  return {normed, x.stride};
}

void AddRows(Matrix out, int64_t rows, Matrix addend) {
  constexpr int64_t kPiece = 256;
  float sums[kPiece], terms[kPiece];
  for (int64_t r = 0; r < rows; ++r) {
    ForEachPiece({0, out.stride}, kPiece, [&](Range piece) {
      out.FromRow(r).floats.Read(piece.begin, piece.size(), sums);
      addend.FromRow(r).floats.Read(piece.begin, piece.size(), terms);
      for (int64_t i = 0; i < piece.size(); i += kLanes) {
        Store(sums + i, Load(sums + i) + Load(terms + i));
      }
      out.FromRow(r).floats.Write(piece.begin, piece.size(), sums);
    });
  }
}

}  // namespace portakern
