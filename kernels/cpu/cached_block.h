// The softmax of some queries over one block of a cache.
//
// Blocks are cut at fixed positions of the sequence, and each starts its softmax afresh. A query's
// result is its blocks merged in order. That, and the tiles' order of sums, makes it the same to
// the bit whatever shares its batch, wherever its pages lie, and however the work is shared out.
#pragma once

#include "attention.h"
#include "cached_codes.h"

namespace portakern {

constexpr int64_t kBlockKeys = 256;
static_assert(kBlockKeys <= kMostCodesInASum);

// Attention whose keys and values are `cache`'s.
struct CachedAttention {
  const Attention& call;
  const Cache& cache;

  // A partial softmax is its sums of exp(logit - peak) * value, then the peak, then the total.
  int64_t PeakIndex() const { return RoundUp(call.value_size, kLanes); }
  int64_t PartialSize() const { return PeakIndex() + kCacheLine / int64_t{sizeof(float)}; }
};

void AttendCached(const Workers& workers, const CachedAttention& problem, AttentionResults results);

// The same rows of some key heads of one sequence, and the keys to take them through.
struct Work {
  int64_t batch = 0;
  Range heads, rows, keys;

  int64_t size() const { return heads.size() * rows.size(); }
  Query QueryAt(const Attention& call, int64_t i) const {
    return call.QueryAt(batch, heads.begin + i / rows.size(), rows.begin + i % rows.size());
  }
  Range Blocks() const { return {keys.begin / kBlockKeys, CeilDiv(keys.end, kBlockKeys)}; }
  Work InBlock(int64_t block) const {
    return {batch, heads, rows, keys.Within({block * kBlockKeys, (block + 1) * kBlockKeys})};
  }
};

class BlockAttender {
 public:
  // Reads the queries.
  void Begin(const CachedAttention& problem, const Work& work);

  // Leaves each query's partial softmax over `keys`, which lie in one block. It fetches the start
  // of `next` meanwhile.
  void Attend(Range keys, const Work& next, Rows<float> partials);

 private:
  struct Row {
    Query query;
    Range keys;
    float query_unit = 1, weight_unit = 1;  // of those that are rounded to integers
  };

  template <class T>
  void Logits(const T* keys, Range step, const Work& next, CacheSide next_side);
  void Softmax(int64_t row, float* partial) const;
  template <class T>
  void Weigh(const T* values, Range step, const Work& next, CacheSide next_side,
             Rows<float> partials);
  template <class T, class Ahead>
  void WeighTile(Vectors<T> values, Range step, Range tile, Rows<float> partials, Ahead ahead);
  void WeighInIntegers(Range steps, const Work& next, Rows<float> partials);

  Work After(Range step) const {
    return {work_.batch, work_.heads, work_.rows, {step.end, work_.keys.end}};
  }
  // Lists the lines of the first step of `next`, in a row for each head of the side being read.
  Rows<const char*> Aim(const Work& next, CacheSide next_side, CacheSide side);
  void GatherScales(CacheSide side, Range step, Rows<float> to) const;
  bool Sees(Range tile, Range keys) const;

  // The queries of the `head`th key head, a tile at a time, if they see any of the step's keys.
  template <class Function>
  void ForEachTile(int64_t head, Range step, Function function) const;

  const CachedAttention* problem_ = nullptr;
  Work work_;
  bool in_integers_ = false, has_few_rows_ = false;
  int64_t base_ = 0;  // the block's first position
  int64_t tile_rows_ = 0;
  std::vector<Row> rows_;
  int64_t indices_[kBlockKeys];  // of each key's first head in the cache
  Rows<float> queries_{}, logits_{}, key_scales_{}, value_scales_{};
  float* staged_ = nullptr;
  Scratch<float> scratch_;
  Scratch<const char*> lines_;
};

}  // namespace portakern
