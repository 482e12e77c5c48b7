#include "mlp.h"

#include "dense.h"

namespace portakern {
namespace {

void ActivateRow(Activation activation, const float* from, int64_t count, float* to) {
  MapRow(to, count, [=](auto load) { return Activate(activation, load(from)); });
}

}  // namespace

void Mlp(const Workers& workers, MlpSizes sizes, Activation activation, const float* x,
         const float* up, const float* bias, const float* down, float* out, float* kept) {
  const int64_t features = sizes.features, hidden = sizes.hidden, columns = sizes.columns;
  Strips first, second;
  first.Pack(workers, {up, hidden}, features, hidden);
  second.Pack(workers, {down, columns}, hidden, columns);
  ForEachBlock(workers, sizes.rows, hidden * (features + columns), [&](Range rows) {
    thread_local Scratch<float> hidden_scratch, sum_scratch;
    const Rows<float> values = ReserveRows(hidden_scratch, rows.size(), kDensePiece);
    const Rows<float> sums = ReserveRows(sum_scratch, rows.size(), columns);
    ForEachPiece({0, hidden}, kDensePiece, [&](Range part) {
      first.Multiply({x + rows.begin * features, features}, rows.size(), {0, features}, part,
                     values);
      for (int64_t r = 0; r < rows.size(); ++r) {
        float* row = values[r];
        float* biased = kept ? kept + (rows.begin + r) * hidden + part.begin : row;
        MapRow(biased, part.size(), [=](auto load) { return load(row) + load(bias + part.begin); });
        ActivateRow(activation, biased, part.size(), row);
      }
      second.Multiply({values.data, values.stride}, rows.size(), part, {0, columns}, sums,
                      part.begin ? Into::kAdd : Into::kOverwrite);
    });
    for (int64_t r = 0; r < rows.size(); ++r) {
      std::copy_n(sums[r], columns, out + (rows.begin + r) * columns);
    }
  });
}

void MlpHiddenGradient(const Workers& workers, MlpSizes sizes, Activation activation,
                       const float* kept, const float* d_out, const float* down, float* d_kept) {
  const int64_t hidden = sizes.hidden, columns = sizes.columns;
  Strips weight;
  weight.Pack(workers, {down, 1, columns}, columns, hidden);
  ForEachBlock(workers, sizes.rows, hidden * columns, [&](Range rows) {
    thread_local Scratch<float> scratch;
    const Rows<float> d_hidden = ReserveRows(scratch, rows.size(), kDensePiece);
    ForEachPiece({0, hidden}, kDensePiece, [&](Range part) {
      weight.Multiply({d_out + rows.begin * columns, columns}, rows.size(), {0, columns}, part,
                      d_hidden);
      for (int64_t r = 0; r < rows.size(); ++r) {
        const int64_t first = (rows.begin + r) * hidden + part.begin;
        PrefetchRow(kept + first, hidden, part.size());
        MapRow(d_kept + first, part.size(), [=](auto load) {
          return PullBack(activation, load(kept + first), load(d_hidden[r]));
        });
      }
    });
  });
}

void MlpDownGradient(const Workers& workers, MlpSizes sizes, Activation activation,
                     const float* kept, const float* d_out, float* d_down) {
  const auto activated = [&](Range rows, Range columns, Rows<float> to) {
    for (int64_t r = 0; r < rows.size(); ++r) {
      const float* from = kept + (rows.begin + r) * sizes.hidden + columns.begin;
      PrefetchRow(from, sizes.hidden, columns.size());
      ActivateRow(activation, from, columns.size(), to[r]);
    }
  };
  WeightGradient(workers, activated, d_out, sizes.rows, sizes.hidden, sizes.columns, d_down);
}

}  // namespace portakern
