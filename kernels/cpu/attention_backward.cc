// Attention's gradients, recomputing the weights P a block at a time.
//
// With dP = dOut V^T, the logits' gradient is dS = P * (dP - sum(dOut * Out)). Then dQ = dS K,
// dK = dS^T Q and dV = P^T dOut.

#include <cmath>

#include "attention_panel.h"
#include "operand_gradients.h"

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
    d_outs = Gather(saved.d_out, call.value_size, scratch_[0]);
    d_queries = ReserveSums(scratch_[1], call.key_size, *this);
    query_sums = LongSums(d_queries.data, call.key_size * kPanelQueries);
    d_out_lanes_ = ReserveLanes(scratch_[2], call.value_size);
    TransposeBlock(d_outs, d_out_lanes_, size(), call.value_size);

    thread_local Scratch<float> scratch;
    const Rows<const float> outs = Gather(saved.results.out, call.value_size, scratch);
    for (int64_t lane = 0; lane < lanes(); ++lane) {
      F32 sum = {};
      for (int64_t i = 0; i < call.value_size; i += kLanes) {
        sum += portakern::Load(outs[lane] + i) * portakern::Load(d_outs[lane] + i);
      }
      expected_[lane] = SumLanes(sum);
    }
  }

  // False if a score such as -1e9 on a whole row has swallowed the log of the sum in a residual.
  bool TakeSoftmaxFrom(const Attention& call, const float* residual) {
    constexpr float kLargestExact = 16;
    float own[kPanelQueries];
    for (int64_t lane = 0; lane < lanes(); ++lane) {
      own[lane] = residual[call.IndexOf(QueryAt(lane))];
      const bool is_large = std::abs(own[lane]) > kLargestExact && own[lane] != -kInfinity;
      if (is_large && !call.mods.score.empty()) return false;
    }
    std::copy_n(own, lanes(), peaks);
    std::fill_n(totals, lanes(), 1.0F);
    return true;
  }

  // Gives P after dropout, and the gradient of the products of the queries and the keys. It adds to
  // the operands' `sums`.
  void Differentiate(const Attention& call, const KeyBlock& block, Range keys,
                     const OperandSums* sums, Rows<float> weights, Rows<float> d_logits) const {
    using portakern::Load;
    thread_local Scratch<float> scratch;
    const Rows<float> capped{scratch.Reserve(2 * kPanelKeys * kPanelQueries), kPanelQueries};
    const Rows<float> factors = capped.From(kPanelKeys, 0);
    const Program& through_mod = call.mods.score_gradient;
    CappedLogits(block, keys, weights);
    if (call.soft_cap != 0 || through_mod.ReadsInput(Mods::kScores)) {
      std::copy(weights[0], weights[keys.size()], capped[0]);
    }
    Adjust(keys, weights);
    const bool drops = call.Drops();
    if (drops) DropoutFactors(keys, factors);
    const Rows<const float> values = block.ValuesFrom(keys.begin);
    call.Multiply({values.data, values.stride}, d_out_lanes_, d_logits, keys.size(),
                  call.value_size, size(), Into::kOverwrite);
    const float scale = call.scale, early_scale = through_mod.empty() ? scale : 1;
    for (int64_t lane = 0; lane < size(); lane += kLanes) {
      const F32 peak = FinitePeak(Load(peaks + lane)), total = Load(totals + lane);
      const F32 inverse = total == 0.0F ? F32{} : 1.0F / total, expected = Load(expected_ + lane);
      for (int64_t k = 0; k < keys.size(); ++k) {
        const F32 weight = Exp(Load(weights[k] + lane) - peak) * inverse;
        const F32 kept = drops ? Load(factors[k] + lane) : Splat(1.0F);
        const F32 gradient = weight * (Load(d_logits[k] + lane) * kept - expected);
        Store(weights[k] + lane, weight * kept);
        Store(d_logits[k] + lane, gradient * early_scale);
      }
    }
    if (!through_mod.empty()) {
      ForEachTile(keys, [&](const LogitTile& tile, int64_t first) {
        const TileView inputs[] = {{capped[first], kPanelQueries},
                                   {d_logits[first], kPanelQueries}};
        Update(d_logits.From(first, 0), tile.shape(),
               call.mods.Run(through_mod, tile, inputs, sums),
               [=](F32, F32 gradient) { return gradient * scale; });
      });
    }
    if (call.soft_cap == 0) return;
    Update(d_logits, {keys.size(), lanes()}, {capped.data, capped.stride},
           [inverse = 1 / call.soft_cap](F32 gradient, F32 logit) {
             const F32 tanh = logit * inverse;
             return gradient * (1.0F - tanh * tanh);
           });
  }

  Rows<const float> d_outs{};  // a query to a row
  Rows<float> d_queries{};     // a query to a lane
  LongSums query_sums;

 private:
  Rows<float> d_out_lanes_{};
  float expected_[kPanelQueries];
  Scratch<float> scratch_[3];
};

// The gradients of one head's keys and values, side by side in each row.
class KeySums {
 public:
  KeySums(const Attention& call, float* data) : call_(call), rows_{data, Stride(call)} {}

  static int64_t Stride(const Attention& call) {
    return RoundUp(call.key_size, kLanes) + RoundUp(call.value_size, kLanes);
  }

  void AddRows(const Saved& saved, int64_t b, int64_t key_head, Range rows, Floats d_query,
               const OperandSums* sums) const {
    thread_local GradientPanel panels[kMostPanels];
    thread_local Scratch<float> scratch;
    const Rows<float> weights{scratch.Reserve(2 * kPanelKeys * kPanelQueries), kPanelQueries};
    const Rows<float> d_logits = weights.From(kPanelKeys, 0);
    const int64_t count = CeilDiv(rows.size(), kPanelQueries);
    for (int64_t p = 0; p < count; ++p) {
      GradientPanel& panel = panels[p];
      panel.Load(call_, saved, b, key_head, rows.Piece(p, kPanelQueries));
      if (panel.TakeSoftmaxFrom(call_, saved.results.residual)) continue;
      ForEachVisibleBlock(call_, b, key_head, &panel, 1,
                          [&](int64_t, const KeyBlock& block, Range keys) {
                            panel.CappedLogits(block, keys, weights);
                            panel.Adjust(keys, weights);
                            panel.UpdateSoftmax(weights, keys.size(), {}, 0);
                          });
      panel.FinishSoftmax({}, 0);
    }
    const auto add = [&](int64_t p, const KeyBlock& block, Range keys) {
      GradientPanel& panel = panels[p];
      panel.query_sums.Step();
      panel.Differentiate(call_, block, keys, sums, weights, d_logits);
      const Rows<const float> vectors = block.KeysFrom(keys.begin);
      call_.Multiply({vectors.data, 1, vectors.stride}, d_logits, panel.d_queries, call_.key_size,
                     keys.size(), panel.size(), Into::kAdd);
      call_.Multiply({d_logits.data, d_logits.stride}, panel.vectors, rows_.From(keys.begin, 0),
                     keys.size(), panel.size(), call_.key_size, Into::kAdd);
      call_.Multiply({weights.data, weights.stride}, panel.d_outs,
                     rows_.From(keys.begin, ValueColumn()), keys.size(), panel.size(),
                     call_.value_size, Into::kAdd);
    };
    ForEachVisibleBlock(call_, b, key_head, panels, count, add);
    for (int64_t p = 0; p < count; ++p) {
      panels[p].query_sums.Finish();
      panels[p].Scatter(panels[p].d_queries, call_.key_size, d_query);
    }
  }

  void Write(int64_t b, int64_t key_head, const AttentionGradients& gradients) const {
    for (int64_t k = 0; k < call_.keys; ++k) {
      const int64_t index = call_.KeyIndex(b, k, key_head);
      const int64_t ahead = index + Attention::kTokensAhead * call_.key_heads;
      Attention::PrefetchVector(gradients.key, ahead, call_.key_size);
      Attention::PrefetchVector(gradients.value, ahead, call_.value_size);
      gradients.key.Write(index * call_.key_size, call_.key_size, rows_[k]);
      gradients.value.Write(index * call_.value_size, call_.value_size, rows_[k] + ValueColumn());
    }
  }

 private:
  int64_t ValueColumn() const { return RoundUp(call_.key_size, kLanes); }

  const Attention& call_;
  Rows<float> rows_;
};

// One of `count` nearly equal runs of `size` indices.
Range Share(int64_t size, int64_t index, int64_t count) {
  return {size * index / count, size * (index + 1) / count};
}

}  // namespace

void AttendBackward(const Workers& workers, const Attention& call, AttentionResults results,
                    Floats d_out, const AttentionGradients& gradients) {
  const Saved saved{results, d_out};
  const int64_t threads = workers.ThreadsFor(2.5 * call.Cycles(call.keys));
  const int64_t sequences = call.batch * call.key_heads, size = call.keys * KeySums::Stride(call);
  const OperandGradients operands(call, gradients.operands, threads);
  const TaskGrid grid = operands.grid();
  const int64_t parts = grid.parts, panels = CeilDiv(call.RowCount(), kPanelQueries);
  const int64_t step = kPanelQueries * std::clamp<int64_t>(panels / (4 * parts), 1, kMostPanels);
  Scratch<float> shared;
  if (parts > 1) shared.Reserve(sequences * parts * size);

  workers.Run(threads, grid.size(), [&](int64_t task) {
    const TaskGrid place = grid.PlaceOf(task);
    const Range batch = Share(call.batch, place.batches, grid.batches);
    const Range heads = Share(call.key_heads, place.heads, grid.heads);
    const std::vector<OperandSums> operand_sums = operands.SumsFor(task);
    Scratch<float> own;
    for (int64_t i = 0; i < batch.size() * heads.size(); ++i) {
      const int64_t b = batch.begin + i / heads.size(), key_head = heads.begin + i % heads.size();
      const int64_t index = (b * call.key_heads + key_head) * parts + place.parts;
      float* data = parts > 1 ? shared.data() + index * size : own.Reserve(size);
      std::fill_n(data, size, 0.0F);
      const KeySums sums(call, data);
      LongSums long_sums(data, size, kMostAdditions * kPanelQueries / step);
      for (int64_t piece = place.parts; piece * step < call.RowCount(); piece += parts) {
        long_sums.Step();
        sums.AddRows(saved, b, key_head, Range{0, call.RowCount()}.Piece(piece, step),
                     gradients.query, operand_sums.data());
      }
      long_sums.Finish();
      if (parts == 1) sums.Write(b, key_head, gradients);
    }
  });
  operands.Finish();
  workers.Run(threads, parts > 1 ? sequences : 0, [&](int64_t sequence) {
    float* total = shared.data() + sequence * parts * size;
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < size; ++i) total[i] += total[part * size + i];
    }
    KeySums(call, total).Write(sequence / call.key_heads, sequence % call.key_heads, gradients);
  });
}

}  // namespace portakern
