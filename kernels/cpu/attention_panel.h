// A panel of queries, one to a lane, as the prefill and backward kernels hold them.
//
// Everything is transposed: logits are [keys][queries], and results [features][queries]. So the
// softmax needs no sums across lanes, keys and values need no transposing, and any head size fits.
#pragma once

#include <optional>

#include "attention.h"
#include "long_sums.h"
#include "simd_math.h"

namespace portakern {

constexpr int64_t kPanelQueries = 64;
constexpr int64_t kPanelKeys = 96;
// This many panels share each copy of a block of keys.
constexpr int64_t kMostPanels = 4;
// A mod runs on so many of a block's keys at a time, so that its registers stay in L1.
constexpr int64_t kModKeys = 32;

// A query that has seen nothing has a peak of -inf, and -inf less that is NaN.
PK_INLINE F32 FinitePeak(F32 peak) { return peak == -kInfinity ? F32{} : peak; }

// Some keys and values of one head, in float32.
class KeyBlock {
 public:
  void Load(const Attention& call, int64_t b, int64_t key_head, Range range);

  Rows<const float> KeysFrom(int64_t key) const { return keys_.From(key - first_, 0); }
  Rows<const float> ValuesFrom(int64_t key) const { return values_.From(key - first_, 0); }

 private:
  int64_t first_ = 0;
  Rows<const float> keys_{}, values_{};
  Scratch<float> key_scratch_, value_scratch_;
};

class QueryPanel {
 public:
  // Takes up to kPanelQueries rows of a key head, and starts their softmax.
  void Load(const Attention& call, int64_t b, int64_t key_head, Range rows);

  int64_t size() const { return size_; }
  int64_t lanes() const { return RoundUp(size_, kLanes); }
  Query QueryAt(int64_t lane) const { return queries_[lane]; }
  Range AllKeys() const { return any_sees_; }

  // The part of `block` that is worth computing; it is empty if the masks hide all of it.
  Range VisibleIn(Range block) const;

  // Each query's vector of a [batch, queries, heads, size] tensor, then rows of zeros.
  Rows<const float> Gather(Floats tensor, int64_t size, Scratch<float>& scratch) const;
  // Writes [size][queries] to such a tensor.
  void Scatter(Rows<const float> from, int64_t size, Floats tensor) const;

  // logits[keys][queries], scaled and capped.
  void CappedLogits(const KeyBlock& block, Range keys, Rows<float> logits) const;
  // Applies the bias and the score_mod, and puts -inf where a key is not seen.
  void Adjust(Range keys, Rows<float> logits) const;

  // Turns logits into exp(logit - peak), and brings `sums` [size][queries] to the new peak.
  void UpdateSoftmax(Rows<float> logits, int64_t keys, Rows<float> sums, int64_t size);
  // Call this after the last block, before `sums` or `totals` are read.
  void FinishSoftmax(Rows<float> sums, int64_t size);

  // What dropout multiplies each weight by.
  void DropoutFactors(Range keys, Rows<float> factors) const;

  // Calls visit(tile, its first row) on each of the tiles that mods take the keys in.
  template <class Visit>
  void ForEachTile(Range keys, Visit visit) const {
    ForEachPiece(keys, kModKeys, [&](Range some) {
      visit(LogitTile::OfPanel(queries_, size_, call_->GroupSize(), some), some.begin - keys.begin);
    });
  }

  // Each query's largest logit so far, and its sum of exp(logit - peak).
  alignas(kCacheLine) float peaks[kPanelQueries];
  alignas(kCacheLine) float totals[kPanelQueries];
  Rows<const float> vectors{};  // the queries, one to a row and not scaled

 private:
  // The queries' vectors where they lie, unless they need a copy.
  std::optional<Rows<float>> InPlace(Floats tensor, int64_t size) const;

  void HideGaps(Range keys, Rows<float> logits) const;

  // As LongSums does, but what was moved must also be brought to the new peak.
  void MoveSums(Rows<float> sums, int64_t size);

  // The hash of portakern/_ops/attention/dropout.py.
  template <class Word>
  PK_INLINE static Word Combine(Word seed, uint32_t counter) {
    Word x = seed ^ (counter * 0x9e3779b9U);
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
  }

  const Attention* call_ = nullptr;
  int64_t size_ = 0;
  Range any_sees_, all_see_;
  Query queries_[kPanelQueries];
  int32_t first_keys_[kPanelQueries], end_keys_[kPanelQueries];
  uint32_t seeds_[kPanelQueries];
  Scratch<float> vector_scratch_;
  Scratch<float> scaled_queries_;  // [key_size][queries]
  int64_t blocks_ = 0;
  Rows<float> moved_{};  // the sums, then the totals, then the peaks that they were moved at
  Scratch<float> moved_scratch_;
};

// Room for [rows][kPanelQueries], with the rows rounded up to whole vectors.
inline Rows<float> ReserveLanes(Scratch<float>& scratch, int64_t rows) {
  return {scratch.Reserve(RoundUp(rows, kLanes) * kPanelQueries), kPanelQueries};
}

// The same, with zeros in the lanes that a panel uses.
inline Rows<float> ReserveSums(Scratch<float>& scratch, int64_t rows, const QueryPanel& panel) {
  const Rows<float> sums = ReserveLanes(scratch, rows);
  for (int64_t lane = 0; lane < panel.size(); lane += kLanes) {
    for (int64_t row = 0; row < RoundUp(rows, kLanes); ++row) Store(sums[row] + lane, F32{});
  }
  return sums;
}

// Room for [kPanelQueries][size].
inline Rows<float> ReserveQueries(Scratch<float>& scratch, int64_t size) {
  return {scratch.Reserve(kPanelQueries * PaddedStride(size)), PaddedStride(size)};
}

// Calls visit(panel index, block, keys) for each block of keys that a panel sees.
template <class Panel, class Visit>
void ForEachVisibleBlock(const Attention& call, int64_t b, int64_t key_head, const Panel* panels,
                         int64_t count, Visit visit) {
  thread_local KeyBlock block;
  Range all;
  for (int64_t p = 0; p < count; ++p) all = all.Joined(panels[p].AllKeys());
  ForEachPiece(all, kPanelKeys, [&](Range range) {
    bool loaded = false;
    for (int64_t p = 0; p < count; ++p) {
      const Range keys = panels[p].VisibleIn(range);
      if (keys.empty()) continue;
      if (!std::exchange(loaded, true)) block.Load(call, b, key_head, range);
      visit(p, block, keys);
    }
  });
}

}  // namespace portakern
