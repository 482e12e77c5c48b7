// Attention for a few queries over many keys, where the time goes in reading the cache.
//
// Each task takes a run of keys for all the heads, so that it reads memory in order, and leaves a
// partial softmax. The partial ones are then merged.

#include <cmath>
#include <vector>

#include "attention_panel.h"

namespace portakern {
namespace {

constexpr int64_t kBlockKeys = 16;
static_assert(kBlockKeys % kLanes == 0);

// For every row of one sequence, by key head and then by row.
struct Partial {
  Rows<float> sums;  // of exp(logit - peak) * value
  float* peaks;
  float* totals;
};

class Decoder {
 public:
  Decoder(const Attention& call, int64_t splits)
      : call_(call),
        splits_(splits),
        rows_(call.key_heads * call.RowCount()),
        key_stride_(RoundUp(call.key_size, kLanes)),
        value_stride_(RoundUp(call.value_size, kLanes)),
        partial_size_(RoundUp(rows_ * (value_stride_ + 2), kCacheLine)) {
    partials_.Reserve(call.batch * splits * partial_size_);
  }

  void Attend(int64_t b, int64_t split, Range keys) const {
    const Partial partial = PartialOf(b, split);
    std::fill(partial.sums[0], partial.sums[rows_], 0.0F);
    std::fill_n(partial.peaks, rows_, -kInfinity);
    std::fill_n(partial.totals, rows_, 0.0F);
    if (keys.empty()) return;

    thread_local Scratch<float> scratch;
    thread_local std::vector<Row> rows;
    const Rows<float> queries{scratch.Reserve(rows_ * key_stride_), key_stride_};
    rows.clear();
    for (int64_t row = 0; row < rows_; ++row) {
      const Query q = QueryAt(b, row);
      rows.push_back({q, call_.KeysOf(q)});
      call_.query.Read(call_.IndexOf(q) * call_.key_size, call_.key_size, queries[row]);
    }
    const int64_t count = call_.RowCount();
    ForEachPiece(keys, kBlockKeys, [&](Range block) {
      for (int64_t head = 0, row = 0; head < call_.key_heads; ++head, row += count) {
        const Partial part{partial.sums.From(row, 0), partial.peaks + row, partial.totals + row};
        AttendBlock(b, head, block, rows.data() + row, queries.From(row, 0), part);
      }
    });
  }

  void Merge(int64_t b, AttentionResults results) const {
    const Rows<float> merged = PartialOf(b, 0).sums;
    for (int64_t row = 0; row < rows_; ++row) {
      const Query q = QueryAt(b, row);
      float peak = call_.SinkOf(q);
      for (int64_t s = 0; s < splits_; ++s) peak = std::max(peak, PartialOf(b, s).peaks[row]);
      const float shift = peak == -kInfinity ? 0 : peak;
      float total = std::exp(call_.SinkOf(q) - shift);
      for (int64_t s = 0; s < splits_; ++s) {
        const Partial part = PartialOf(b, s);
        const float factor = std::exp(part.peaks[row] - shift);
        total += factor * part.totals[row];
        for (int64_t i = 0; i < value_stride_; i += kLanes) {
          Store(merged[row] + i,
                Load(part.sums[row] + i) * factor + (s ? Load(merged[row] + i) : F32{}));
        }
      }
      for (int64_t i = 0; i < value_stride_; i += kLanes) {
        Store(merged[row] + i, total == 0 ? F32{} : Load(merged[row] + i) / total);
      }
      results.out.Write(call_.IndexOf(q) * call_.value_size, call_.value_size, merged[row]);
      results.residual[call_.IndexOf(q)] = shift + std::log(total);
    }
  }

 private:
  struct Row {
    Query query;
    Range keys;
  };

  Query QueryAt(int64_t b, int64_t row) const {
    return call_.QueryAt(b, row / call_.RowCount(), row % call_.RowCount());
  }

  Partial PartialOf(int64_t b, int64_t split) const {
    float* data = partials_.data() + (b * splits_ + split) * partial_size_;
    return {
        {data, value_stride_}, data + rows_ * value_stride_, data + rows_ * (value_stride_ + 1)};
  }

  // In place where the tensor is already float32 in whole vectors.
  Rows<const float> View(Floats tensor, int64_t size, int64_t b, int64_t head, Range keys) const {
    if (tensor.type == FloatType::kFloat32 && size % kLanes == 0) {
      const auto* data = static_cast<const float*>(tensor.data);
      return {data + call_.KeyIndex(b, keys.begin, head) * size, call_.key_heads * size};
    }
    thread_local Scratch<float> scratch;
    const int64_t stride = RoundUp(size, kLanes);
    const Rows<float> copy{scratch.Reserve(kBlockKeys * stride), stride};
    for (int64_t k = 0; k < keys.size(); ++k) {
      tensor.Read(call_.KeyIndex(b, keys.begin + k, head) * size, size, copy[k]);
    }
    return copy;
  }

  // While one block is worked on, each head fetches its share of the next, in memory order.
  void PrefetchShare(Floats tensor, int64_t size, int64_t b, int64_t head, Range keys) const {
    const int64_t bytes = size * tensor.ElementBytes();
    const int64_t first = (call_.KeyIndex(b, keys.end, 0) + head * kBlockKeys) * bytes;
    for (int64_t i = 0; i < kBlockKeys * bytes; i += kCacheLine) Prefetch(tensor.data, first + i);
  }

  void AttendBlock(int64_t b, int64_t head, Range keys, const Row* rows, Rows<const float> queries,
                   Partial partial) const {
    const int64_t count = call_.RowCount();
    if (call_.mask.data || call_.key_segments) {
      const auto sees = [&](const Row& row) { return call_.SeesAny(row.query, keys); };
      if (std::none_of(rows, rows + count, sees)) return;
    }
    alignas(kCacheLine) float weights[kMostDecodeRows][kBlockKeys];
    PrefetchShare(call_.key, call_.key_size, b, head, keys);
    const Rows<const float> key_rows = View(call_.key, call_.key_size, b, head, keys);
    for (int64_t r = 0; r < count; ++r) {
      Logits(queries[r], key_rows, keys.size(), weights[r]);
      if (call_.NeedsAdjusting()) call_.Adjust(rows[r].query, keys, weights[r], 1);
      const Range seen = rows[r].keys.Within(keys);
      for (int64_t k = 0; seen.size() != kBlockKeys && k < kBlockKeys; ++k) {
        if (keys.begin + k < seen.begin || keys.begin + k >= seen.end) weights[r][k] = -kInfinity;
      }
      UpdateSoftmax(weights[r], partial.sums[r], partial.peaks[r], partial.totals[r]);
    }
    PrefetchShare(call_.value, call_.value_size, b, head, keys);
    Gemm({weights[0], kBlockKeys}, View(call_.value, call_.value_size, b, head, keys), partial.sums,
         count, keys.size(), call_.value_size, Into::kAdd);
  }

  void Logits(const float* query, Rows<const float> keys, int64_t count, float* logits) const {
    for (int64_t first = 0; first < kBlockKeys; first += kLanes) {
      F32 dots[kLanes] = {};
      for (int64_t i = 0; i < key_stride_; i += kLanes) {
        const F32 features = Load(query + i);
        const float* key = keys[std::min(first, count - 1)] + i;
        PK_UNROLL for (int k = 0; k < kLanes; ++k) {
          dots[k] += features * Load(key);
          key += first + k + 1 < count ? keys.stride : 0;  // spare lanes repeat the last key
        }
      }
      const F32 scaled = SumEach(dots) * call_.scale;
      const float cap = call_.soft_cap;
      Store(logits + first, cap == 0 ? scaled : cap * Tanh(scaled * (1 / cap)));
    }
  }

  void UpdateSoftmax(float* logits, float* sums, float& peak, float& total) const {
    F32 largest = Load(logits);
    for (int64_t k = kLanes; k < kBlockKeys; k += kLanes) largest = Max(largest, Load(logits + k));
    if (const float highest = MaxLane(largest); highest > peak) {
      const F32 decay = Exp(Splat(peak - highest));
      for (int64_t i = 0; i < value_stride_; i += kLanes) Store(sums + i, Load(sums + i) * decay);
      total *= decay[0];
      peak = highest;
    }
    F32 added = {};
    for (int64_t k = 0; k < kBlockKeys; k += kLanes) {
      const F32 weights = Exp(Load(logits + k) - FinitePeak(Splat(peak)));
      Store(logits + k, weights);
      added += weights;
    }
    total += SumLanes(added);
  }

  const Attention& call_;
  int64_t splits_, rows_, key_stride_, value_stride_, partial_size_;
  Scratch<float> partials_;
};

Range KeysOfSequence(const Attention& call, int64_t b) {
  Range keys;
  for (int64_t i = 0; i < call.queries; ++i) keys = keys.Joined(call.KeysOf({b, i, 0}));
  return keys;
}

}  // namespace

void AttendDecode(const Workers& workers, const Attention& call, AttentionResults results) {
  int64_t longest = 0;
  for (int64_t b = 0; b < call.batch; ++b)
    longest = std::max(longest, KeysOfSequence(call, b).size());
  const int64_t threads = workers.ThreadsFor(2 * call.Cycles(longest));
  // More than one task a thread evens out the load, if each still has a long run of keys.
  const int64_t tasks = threads * std::clamp<int64_t>(call.batch * longest / (256 * threads), 1, 4);
  const int64_t splits = std::max(threads == 1 ? 1 : CeilDiv(tasks, call.batch),
                                  CeilDiv(longest, kMostAdditions * kBlockKeys));
  const Decoder decoder(call, splits);
  workers.Run(threads, call.batch * splits, [&](int64_t task) {
    const int64_t b = task / splits, split = task % splits;
    const Range keys = KeysOfSequence(call, b);
    decoder.Attend(b, split, keys.Piece(split, RoundUp(CeilDiv(keys.size(), splits), kBlockKeys)));
    if (splits == 1) decoder.Merge(b, results);
  });
  if (splits > 1) workers.Run(threads, call.batch, [&](int64_t b) { decoder.Merge(b, results); });
}

}  // namespace portakern
