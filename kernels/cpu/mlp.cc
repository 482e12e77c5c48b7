#include "mlp.h"

#include "dense.h"

namespace portakern {
namespace {

void ActivateRow(Activation activation, const float* from, int64_t count, float* to) {
  if (activation == Activation::kIdentity && from == to) return;
  MapRow(to, count, [=](auto load) { return Activate(activation, load(from)); });
}

void Pack(const Workers& workers, const float* w, int64_t depth, int64_t columns, bool transposed,
          Strips& to) {
  to.Pack(workers, transposed ? LeftOperand{w, 1, depth} : LeftOperand{w, columns}, depth, columns);
}

}  // namespace

void Mlp(const Workers& workers, MlpForm form, const float* x, const float* up, const float* bias,
         const float* down, float* out, float* kept) {
  const int64_t features = form.features, hidden = form.hidden, columns = down ? form.columns : 0;
  Strips first, second;
  Pack(workers, up, features, hidden, form.transposed, first);
  if (down) Pack(workers, down, hidden, columns, form.transposed, second);
  ForEachBlock(workers, form.rows, hidden * (features + columns), [&](Range rows) {
    thread_local Scratch<float> hidden_scratch, product_scratch, sum_scratch;
    const int64_t count = rows.size();
    const Rows<float> results = Rows<float>{out, form.columns}.From(rows.begin, 0);
    const Rows<float> sums = InPlaceOr(sum_scratch, results, count, columns);
    ForEachPiece({0, hidden}, kDensePiece, [&](Range part) {
      const Rows<float> values =
          down ? ReserveRows(hidden_scratch, count, kDensePiece) : results.From(0, part.begin);
      const Rows<float> biased =
          kept ? Rows<float>{kept, hidden}.From(rows.begin, part.begin) : values;
      const Rows<float> products = InPlaceOr(product_scratch, biased, count, kDensePiece);
      first.Multiply({x + rows.begin * features, features}, count, {0, features}, part, products);
      for (int64_t r = 0; r < count; ++r) {
        MapRow(biased[r], part.size(), [row = products[r], added = bias + part.begin](auto load) {
          return load(row) + load(added);
        });
        ActivateRow(form.activation, biased[r], part.size(), values[r]);
      }
      if (!down) return;
      second.Multiply({values.data, values.stride}, count, part, {0, columns}, sums,
                      part.begin ? Into::kAdd : Into::kOverwrite);
    });
    if (sums.data == results.data) return;
    for (int64_t r = 0; r < count; ++r) std::copy_n(sums[r], columns, results[r]);
  });
}

void MlpHiddenGradient(const Workers& workers, MlpForm form, const float* kept, const float* d_out,
                       const float* down, float* d_kept) {
  const int64_t hidden = form.hidden, columns = form.columns;
  Strips weight;
  Pack(workers, down, columns, hidden, !form.transposed, weight);
  ForEachBlock(workers, form.rows, hidden * columns, [&](Range rows) {
    thread_local Scratch<float> scratch;
    ForEachPiece({0, hidden}, kDensePiece, [&](Range part) {
      const Rows<float> results = Rows<float>{d_kept, hidden}.From(rows.begin, part.begin);
      const Rows<float> d_hidden = InPlaceOr(scratch, results, rows.size(), kDensePiece);
      weight.Multiply({d_out + rows.begin * columns, columns}, rows.size(), {0, columns}, part,
                      d_hidden);
      for (int64_t r = 0; r < rows.size(); ++r) {
        const float *input = kept + (rows.begin + r) * hidden + part.begin, *row = d_hidden[r];
        PrefetchRow(input, hidden, part.size());
        MapRow(results[r], part.size(),
               [=](auto load) { return PullBack(form.activation, load(input), load(row)); });
      }
    });
  });
}

void MlpDownGradient(const Workers& workers, MlpForm form, const float* kept, const float* d_out,
                     float* d_down) {
  const auto activated = [&](Range rows, Range columns, Rows<float> to) {
    for (int64_t r = 0; r < rows.size(); ++r) {
      const float* from = kept + (rows.begin + r) * form.hidden + columns.begin;
      PrefetchRow(from, form.hidden, columns.size());
      ActivateRow(form.activation, from, columns.size(), to[r]);
    }
  };
  WeightGradient(workers, activated, d_out, form.rows, form.hidden, form.columns, d_down);
}

}  // namespace portakern
