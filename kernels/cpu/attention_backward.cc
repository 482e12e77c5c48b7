// Attention's gradients, recomputing the weights P a block at a time.
//
// With dP = dOut V^T, the logits' gradient is dS = P * (dP - sum(dOut * Out)). Then dQ = dS K,
// dK = dS^T Q and dV = P^T dOut.

#include "attention_panel.h"

namespace portakern {
namespace {

struct Saved {
  AttentionResults results;
  Floats d_out;
};

class GradientPanel : public QueryPanel {
 public:
  void Load(const Attention& call, const Saved& saved, int64_t b, int64_t key_head, Range rows) {
    QueryPanel::Load(call, b, key_head, rows);
    queries = ReserveQueries(scratch_[0], call.key_size);
    d_outs = ReserveQueries(scratch_[1], call.value_size);
    d_queries = ReserveLanes(scratch_[2], call.key_size);
    query_sums = LongSums(d_queries.data, call.key_size * kPanelQueries);
    d_out_lanes_ = ReserveLanes(scratch_[3], call.value_size);
    Gather(call.query, call.key_size, queries);
    Gather(saved.d_out, call.value_size, d_outs);
    TransposeBlock(d_outs, d_out_lanes_, size(), call.value_size);

    thread_local Scratch<float> scratch;
    const Rows<float> outs = ReserveQueries(scratch, call.value_size);
    Gather(saved.results.out, call.value_size, outs);
    for (int64_t lane = 0; lane < lanes(); ++lane) {
      F32 sum = {};
      for (int64_t i = 0; i < call.value_size; i += kLanes) {
        sum += portakern::Load(outs[lane] + i) * portakern::Load(d_outs[lane] + i);
      }
      expected_[lane] = SumLanes(sum);
    }
  }

  void TakeSoftmaxFrom(const Attention& call, const float* residual) {
    for (int64_t lane = 0; lane < lanes(); ++lane) {
      peaks[lane] = residual[call.IndexOf(QueryAt(lane))];
      totals[lane] = 1;
    }
  }

  // Gives P after dropout, and `factor` times the gradient of the logits; that is taken before the
  // soft cap if `through_cap`.
  void Differentiate(const Attention& call, const KeyBlock& block, Range keys, bool through_cap,
                     float factor, Rows<float> weights, Rows<float> d_logits) const {
    using portakern::Load;
    thread_local Scratch<float> scratch;
    const Rows<float> capped{scratch.Reserve(kPanelKeys * kPanelQueries), kPanelQueries};
    through_cap = through_cap && call.soft_cap != 0;
    CappedLogits(block, keys, weights);
    if (through_cap) std::copy(weights[0], weights[keys.size()], capped[0]);
    BiasAndMask(keys, weights);
    const Rows<const float> values = block.ValuesFrom(keys.begin);
    call.Multiply({values.data, values.stride}, d_out_lanes_, d_logits, keys.size(),
                  call.value_size, size(), Into::kOverwrite);
    for (int64_t lane = 0; lane < size(); lane += kLanes) {
      const F32 peak = FinitePeak(Load(peaks + lane)), total = Load(totals + lane);
      const F32 inverse = total == 0.0F ? F32{} : 1.0F / total, expected = Load(expected_ + lane);
      for (int64_t k = 0; k < keys.size(); ++k) {
        const F32 weight = Exp(Load(weights[k] + lane) - peak) * inverse;
        const F32 kept = call.dropout_seeds ? DropoutFactors(keys.begin + k, lane) : Splat(1.0F);
        F32 gradient = weight * (Load(d_logits[k] + lane) * kept - expected) * factor;
        if (through_cap) {
          const F32 tanh = Load(capped[k] + lane) * (1 / call.soft_cap);
          gradient *= 1.0F - tanh * tanh;
        }
        Store(weights[k] + lane, weight * kept);
        Store(d_logits[k] + lane, gradient);
      }
    }
  }

  Rows<float> queries{}, d_outs{};  // a query to a row
  Rows<float> d_queries{};          // a query to a lane
  LongSums query_sums;

 private:
  Rows<float> d_out_lanes_{};
  float expected_[kPanelQueries];
  Scratch<float> scratch_[4];
};

// Calls visit(panel, block, keys, weights, d_logits) on each visible block, then finish(panel).
template <class Visit, class Finish>
void ForEachGradientBlock(const Attention& call, const Saved& saved, int64_t b, int64_t key_head,
                          Range rows, Visit visit, Finish finish) {
  thread_local GradientPanel panels[kMostPanels];
  thread_local Scratch<float> scratch;
  const Rows<float> weights{scratch.Reserve(2 * kPanelKeys * kPanelQueries), kPanelQueries};
  const int64_t count = CeilDiv(rows.size(), kPanelQueries);
  for (int64_t p = 0; p < count; ++p) {
    panels[p].Load(call, saved, b, key_head, rows.Piece(p, kPanelQueries));
    if (!call.bias.data) panels[p].TakeSoftmaxFrom(call, saved.results.residual);
  }
  if (call.bias.data) {
    // A bias such as -1e9 on a whole row swallows the log of the sum in the residual.
    ForEachVisibleBlock(call, b, key_head, panels, count,
                        [&](int64_t p, const KeyBlock& block, Range keys) {
                          panels[p].CappedLogits(block, keys, weights);
                          panels[p].BiasAndMask(keys, weights);
                          panels[p].UpdateSoftmax(weights, keys.size(), {}, 0);
                        });
    for (int64_t p = 0; p < count; ++p) panels[p].FinishSoftmax({}, 0);
  }
  ForEachVisibleBlock(call, b, key_head, panels, count,
                      [&](int64_t p, const KeyBlock& block, Range keys) {
                        visit(panels[p], block, keys, weights, weights.From(kPanelKeys, 0));
                      });
  for (int64_t p = 0; p < count; ++p) finish(panels[p]);
}

constexpr int64_t kGroupRows = kMostPanels * kPanelQueries;

// The gradients of one head's keys and values, side by side in each row.
class KeySums {
 public:
  KeySums(const Attention& call, float* data) : call_(call), rows_{data, Stride(call)} {}

  static int64_t Stride(const Attention& call) {
    return RoundUp(call.key_size, kLanes) + RoundUp(call.value_size, kLanes);
  }

  void AddRows(const Saved& saved, int64_t b, int64_t key_head, Range rows, Floats d_query) const {
    const auto add = [&](GradientPanel& panel, const KeyBlock& block, Range keys,
                         Rows<float> weights, Rows<float> d_logits) {
      panel.query_sums.Step();
      panel.Differentiate(call_, block, keys, true, call_.scale, weights, d_logits);
      const Rows<const float> vectors = block.KeysFrom(keys.begin);
      call_.Multiply({vectors.data, 1, vectors.stride}, d_logits, panel.d_queries, call_.key_size,
                     keys.size(), panel.size(), Into::kAdd);
      call_.Multiply({d_logits.data, d_logits.stride}, panel.queries, rows_.From(keys.begin, 0),
                     keys.size(), panel.size(), call_.key_size, Into::kAdd);
      call_.Multiply({weights.data, weights.stride}, panel.d_outs,
                     rows_.From(keys.begin, ValueColumn()), keys.size(), panel.size(),
                     call_.value_size, Into::kAdd);
    };
    ForEachGradientBlock(call_, saved, b, key_head, rows, add, [&](GradientPanel& panel) {
      panel.query_sums.Finish();
      panel.Scatter(panel.d_queries, call_.key_size, d_query);
    });
  }

  void Write(int64_t b, int64_t key_head, AttentionGradients gradients) const {
    for (int64_t k = 0; k < call_.keys; ++k) {
      const int64_t index = call_.KeyIndex(b, k, key_head);
      gradients.key.Write(index * call_.key_size, call_.key_size, rows_[k]);
      gradients.value.Write(index * call_.value_size, call_.value_size, rows_[k] + ValueColumn());
    }
  }

 private:
  int64_t ValueColumn() const { return RoundUp(call_.key_size, kLanes); }

  const Attention& call_;
  Rows<float> rows_;
};

template <class Sum>
void AddBiasGradient(const Workers& workers, const Attention& call, const Saved& saved,
                     Sum* d_bias) {
  const LogitArray<const float>& bias = call.bias;
  const LogitArray<Sum> sums{d_bias, bias.batch_stride, bias.head_stride, bias.query_stride,
                             bias.key_stride};
  const auto add = [&](const GradientPanel& panel, const KeyBlock& block, Range keys,
                       Rows<float> weights, Rows<float> d_logits) {
    panel.Differentiate(call, block, keys, false, 1, weights, d_logits);
    for (int64_t lane = 0; lane < panel.size(); ++lane) {
      Sum* row = panel.QueryAt(lane).RowOf(sums);
      for (int64_t k = 0; k < keys.size(); ++k)
        row[(keys.begin + k) * sums.key_stride] += d_logits[k][lane];
    }
  };

  // A task takes the whole of each axis that the bias is broadcast along, so no two write to the
  // same element.
  const int64_t batch_step = bias.batch_stride ? 1 : call.batch;
  const int64_t head_step = bias.head_stride ? 1 : call.key_heads;
  const int64_t row_step = bias.query_stride ? kPanelQueries * call.GroupSize() : call.RowCount();
  const int64_t across = call.key_heads / head_step, down = CeilDiv(call.RowCount(), row_step);
  const int64_t threads = workers.ThreadsFor(2 * call.Cycles(call.keys));
  workers.Run(threads, call.batch / batch_step * across * down, [&](int64_t task) {
    const Range batch = Range{0, call.batch}.Piece(task / down / across, batch_step);
    const Range heads = Range{0, call.key_heads}.Piece(task / down % across, head_step);
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        ForEachPiece(Range{0, call.RowCount()}.Piece(task % down, row_step), kGroupRows,
                     [&](Range rows) {
                       ForEachGradientBlock(call, saved, b, head, rows, add, [](const auto&) {});
                     });
      }
    }
  });
}

}  // namespace

void AttendBackward(const Workers& workers, const Attention& call, AttentionResults results,
                    Floats d_out, AttentionGradients gradients) {
  const Saved saved{results, d_out};
  const int64_t threads = workers.ThreadsFor(2.5 * call.Cycles(call.keys));
  const int64_t sequences = call.batch * call.key_heads, size = call.keys * KeySums::Stride(call);
  if (sequences == 0) return;
  // When whole heads do not share out evenly, each is cut into parts with their own sums.
  const bool even = sequences % threads == 0 || sequences >= 4 * threads;
  const int64_t parts = even ? 1 : std::min(threads, CeilDiv(4 * threads, sequences));
  const int64_t panels = CeilDiv(call.RowCount(), kPanelQueries);
  const int64_t step = kPanelQueries * std::clamp<int64_t>(panels / (4 * parts), 1, kMostPanels);
  Scratch<float> shared;
  if (parts > 1) shared.Reserve(sequences * parts * size);

  workers.Run(threads, sequences * parts, [&](int64_t task) {
    const int64_t b = task / parts / call.key_heads, key_head = task / parts % call.key_heads;
    Scratch<float> own;
    float* data = parts > 1 ? shared.data() + task * size : own.Reserve(size);
    std::fill_n(data, size, 0.0F);
    const KeySums sums(call, data);
    LongSums long_sums(data, size, kMostAdditions * kPanelQueries / step);
    for (int64_t piece = task % parts; piece * step < call.RowCount(); piece += parts) {
      long_sums.Step();
      sums.AddRows(saved, b, key_head, Range{0, call.RowCount()}.Piece(piece, step),
                   gradients.query);
    }
    long_sums.Finish();
    if (parts == 1) sums.Write(b, key_head, gradients);
  });
  workers.Run(threads, parts > 1 ? sequences : 0, [&](int64_t sequence) {
    float* total = shared.data() + sequence * parts * size;
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < size; ++i) total[i] += total[part * size + i];
    }
    KeySums(call, total).Write(sequence / call.key_heads, sequence % call.key_heads, gradients);
  });
}

void AttendBiasBackward(const Workers& workers, const Attention& call, AttentionResults results,
                        Floats d_out, float* d_bias, int64_t bias_size) {
  std::fill_n(d_bias, bias_size, 0.0F);
  if (call.batch == 0 || call.RowCount() == 0 || call.keys == 0) return;
  const double logits = double(call.batch * call.heads) * double(call.queries) * double(call.keys);
  if (logits <= double(bias_size * kMostAdditions))
    return AddBiasGradient(workers, call, {results, d_out}, d_bias);
  // Each element is broadcast to very many logits.
  Scratch<double> wide;
  AddBiasGradient(workers, call, {results, d_out}, wide.ReserveZeros(bias_size));
  for (int64_t i = 0; i < bias_size; ++i) d_bias[i] = static_cast<float>(wide.data()[i]);
}

}  // namespace portakern
