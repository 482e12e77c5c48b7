#include <cmath>

#include "attention_panel.h"

namespace portakern {
namespace {

void Finish(const Attention& call, QueryPanel& panel, Rows<float> sums, AttentionResults results) {
  panel.FinishSoftmax(sums, call.value_size);
  for (int64_t lane = 0; lane < panel.size(); lane += kLanes) {
    const F32 total = Load(panel.totals + lane), factor = total == 0.0F ? F32{} : 1.0F / total;
    for (int64_t i = 0; i < call.value_size; ++i) {
      Store(sums[i] + lane, total == 0.0F ? F32{} : Load(sums[i] + lane) * factor);
    }
  }
  panel.Scatter(sums, call.value_size, results.out);
  for (int64_t lane = 0; lane < panel.size(); ++lane) {
    results.residual[call.IndexOf(panel.QueryAt(lane))] =
        panel.peaks[lane] + std::log(panel.totals[lane]);
  }
}

void AttendRows(const Attention& call, int64_t b, int64_t key_head, Range rows,
                AttentionResults results) {
  thread_local QueryPanel panels[kMostPanels];
  thread_local Scratch<float> sum_scratch[kMostPanels], logit_scratch;
  const Rows<float> weights{logit_scratch.Reserve(2 * kPanelKeys * kPanelQueries), kPanelQueries};
  const Rows<float> factors = weights.From(kPanelKeys, 0);
  const int64_t count = CeilDiv(rows.size(), kPanelQueries);
  Rows<float> sums[kMostPanels];
  for (int64_t p = 0; p < count; ++p) {
    panels[p].Load(call, b, key_head, rows.Piece(p, kPanelQueries));
    sums[p] = ReserveSums(sum_scratch[p], call.value_size, panels[p]);
  }
  ForEachVisibleBlock(
      call, b, key_head, panels, count, [&](int64_t p, const KeyBlock& block, Range keys) {
        QueryPanel& panel = panels[p];
        panel.CappedLogits(block, keys, weights);
        panel.Adjust(keys, weights);
        panel.UpdateSoftmax(weights, keys.size(), sums[p], call.value_size);
        if (call.Drops()) {
          panel.DropoutFactors(keys, factors);
          Update(weights, {keys.size(), panel.lanes()}, {factors.data, factors.stride},
                 [](F32 weight, F32 factor) { return weight * factor; });
        }
        const Rows<const float> values = block.ValuesFrom(keys.begin);
        call.Multiply({values.data, 1, values.stride}, weights, sums[p], call.value_size,
                      keys.size(), panel.size(), Into::kAdd);
      });
  for (int64_t p = 0; p < count; ++p) Finish(call, panels[p], sums[p], results);
}

}  // namespace

void AttendPrefill(const Workers& workers, const Attention& call, AttentionResults results) {
  const int64_t threads = workers.ThreadsFor(call.Cycles(call.keys));
  const int64_t sequences = call.batch * call.key_heads;
  const int64_t panels = sequences * CeilDiv(call.RowCount(), kPanelQueries);
  const int64_t step = kPanelQueries * std::clamp<int64_t>(panels / (4 * threads), 1, kMostPanels);
  const int64_t pieces = CeilDiv(call.RowCount(), step);
  workers.RunNeighbours(threads, sequences * pieces, [&](int64_t task) {
    // Under a causal mask the last rows take longest, so they go first.
    const int64_t sequence = task / pieces, piece = pieces - 1 - task % pieces;
    AttendRows(call, sequence / call.key_heads, sequence % call.key_heads,
               Range{0, call.RowCount()}.Piece(piece, step), results);
  });
}

}  // namespace portakern
