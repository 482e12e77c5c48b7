// Each row is read from memory once, and worked on in the cache.

#include "norm.h"

#include <cmath>

#include "long_sums.h"

namespace portakern {
namespace {

// Sums term(i) over a padded row, in several chains and in pieces, for speed and for accuracy.
template <class Term>
PK_INLINE float SumOver(int64_t size, Term term) {
  double total = 0;
  ForEachPiece({0, size}, 256 * kLanes, [&](Range piece) {
    F32 sums[4] = {};
    int64_t i = piece.begin;
    for (; i + 3 * kLanes < piece.end; i += 4 * kLanes) {
      PK_UNROLL for (int chain = 0; chain < 4; ++chain) sums[chain] += term(i + chain * kLanes);
    }
    for (; i < piece.end; i += kLanes) sums[0] += term(i);
    total += SumLanes(sums[0] + sums[1] + (sums[2] + sums[3]));
  });
  return static_cast<float>(total);
}

void Subtract(float* row, int64_t size, float amount) {
  for (int64_t i = 0; i < size; i += kLanes) Store(row + i, Load(row + i) - amount);
  std::fill(row + size, row + RoundUp(size, kLanes), 0.0F);
}

// Reads a row, centred if it is to be and padded with zeros, and returns its inverse deviation.
float ReadRow(const Norm& norm, int64_t index, float* row) {
  const auto size = static_cast<float>(norm.size);
  norm.x.Read(index * norm.size, norm.size, row);
  if (norm.centred) {
    // The first element is a cheap estimate of the mean, without which a large mean's rounding
    // swamps a small spread.
    Subtract(row, norm.size, row[0]);
    Subtract(row, norm.size, SumOver(norm.size, [&](int64_t i) { return Load(row + i); }) / size);
  }
  const float squares =
      SumOver(norm.size, [&](int64_t i) { return Load(row + i) * Load(row + i); });
  return 1 / std::sqrt(squares / size + norm.epsilon);
}

void ReadOr(Floats vector, float absent, int64_t size, float* to) {
  if (vector.data) return vector.Read(0, size, to);
  std::fill_n(to, RoundUp(size, kLanes), absent);
}

// What a row costs, however short it is.
constexpr double kRowCycles = 30;

// Four shares for each thread even out the load.
int64_t RowsPerShare(const Norm& norm, int64_t threads) {
  return CeilDiv(norm.rows, threads == 1 ? 1 : 4 * threads);
}

}  // namespace

void Normalise(const Workers& workers, const Norm& norm, Floats out) {
  if (norm.rows == 0 || norm.size == 0) return;
  const int64_t size = norm.size, stride = PaddedStride(size);
  const int64_t threads = workers.ThreadsFor(double(norm.rows) * (double(size) / 2 + kRowCycles));
  const int64_t step = RowsPerShare(norm, threads);
  workers.Run(threads, CeilDiv(norm.rows, step), [&](int64_t share) {
    thread_local Scratch<float> scratch;
    float *row = scratch.Reserve(3 * stride), *scale = row + stride, *bias = scale + stride;
    ReadOr(norm.scale, 1, size, scale);
    ReadOr(norm.bias, 0, size, bias);
    const Range rows = Range{0, norm.rows}.Piece(share, step);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const float inverse = ReadRow(norm, r, row);
      for (int64_t i = 0; i < size; i += kLanes) {
        Store(row + i, Load(row + i) * inverse * Load(scale + i) + Load(bias + i));
      }
      out.Write(r * size, size, row);
    }
  });
}

// With y the normalised row and g = d_out * scale, d_x = (g - y mean(g y) - mean(g)) / deviation;
// the last mean only if the row is centred.
void NormaliseBackward(const Workers& workers, const Norm& norm, Floats d_out, Floats d_x,
                       float* d_weights) {
  const int64_t size = norm.size, stride = PaddedStride(size);
  std::fill_n(d_weights, 2 * size, 0.0F);
  if (norm.rows == 0 || size == 0) return;
  const int64_t threads = workers.ThreadsFor(double(norm.rows) * (double(size) + 2 * kRowCycles));
  const int64_t step = RowsPerShare(norm, threads), shares = CeilDiv(norm.rows, step);
  Scratch<float> partial;
  partial.ReserveZeros(shares * 2 * stride);
  workers.Run(threads, shares, [&](int64_t share) {
    thread_local Scratch<float> scratch;
    float *y = scratch.Reserve(3 * stride), *g = y + stride, *scale = g + stride;
    float *d_scale = partial.data() + share * 2 * stride, *d_bias = d_scale + stride;
    ReadOr(norm.scale, 1, size, scale);
    const Range rows = Range{0, norm.rows}.Piece(share, step);
    LongSums sums(d_scale, 2 * stride);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      sums.Step();
      const float inverse = ReadRow(norm, r, y), share_of_row = 1 / static_cast<float>(size);
      d_out.Read(r * size, size, g);
      const float along = share_of_row * SumOver(size, [&](int64_t i) {
                            const F32 normal = Load(y + i) * inverse, cotangent = Load(g + i);
                            const F32 scaled = cotangent * Load(scale + i);
                            Store(d_scale + i, Load(d_scale + i) + cotangent * normal);
                            if (norm.centred) Store(d_bias + i, Load(d_bias + i) + cotangent);
                            Store(y + i, normal);
                            Store(g + i, scaled);
                            return scaled * normal;
                          });
      const float mean =
          norm.centred ? share_of_row * SumOver(size, [&](int64_t i) { return Load(g + i); }) : 0;
      for (int64_t i = 0; i < size; i += kLanes) {
        Store(g + i, (Load(g + i) - Load(y + i) * along - mean) * inverse);
      }
      d_x.Write(r * size, size, g);
    }
    sums.Finish();
  });
  for (int64_t part = 0; part < 2 * shares; ++part) {
    float* total = d_weights + part % 2 * size;
    for (int64_t i = 0; i < size; ++i) total[i] += partial.data()[part * stride + i];
  }
}

}  // namespace portakern
