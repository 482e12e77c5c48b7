#include "cached_block.h"

#include <array>

#include "attention_panel.h"

namespace portakern {
namespace {

// With more tiles of rows, it pays to expand the keys and values to float32 once.
constexpr int64_t kMostTilesInPlace = 2;

constexpr auto kInOrder = [] {
  std::array<int64_t, kStepKeys> indices{};
  for (int64_t k = 0; k < kStepKeys; ++k) indices[k] = k;
  return indices;
}();

// The whole step that holds a position.
Range StepAt(int64_t position) {
  const int64_t begin = position / kStepKeys * kStepKeys;
  return {begin, begin + kStepKeys};
}

template <class T>
void AddAllValues(Rows<const float> weights, Vectors<T> values, Range keys, int64_t rows,
                  Rows<float> sums, Lookahead& ahead) {
  if (keys.empty()) return;
  WithConstant<kGemmRows>(rows, [&](auto height) {
    int64_t column = 0;
    for (; column + kGemmColumns <= values.size; column += kGemmColumns) {
      AddValues<height, kGemmVectors>(weights, values, keys, column, sums, ahead);
    }
    if constexpr (std::is_same_v<T, float>) {
      if (column == values.size) return;
      WithConstant<kGemmVectors - 1>((values.size - column) / kLanes, [&](auto width) {
        AddValues<decltype(height)::value, width>(weights, values, keys, column, sums, ahead);
      });
    }
  });
}

}  // namespace

void BlockAttender::Begin(const CachedAttention& problem, const Work& work) {
  const Attention& call = problem.call;
  problem_ = &problem;
  work_ = work;
  tiles_ = CeilDiv(work.rows.size(), kGemmRows);
  tile_rows_ = CeilDiv(work.rows.size(), tiles_);
  const int64_t count = work.size(), heads = work.heads.size();
  const int64_t query_stride = PaddedStride(call.key_size), stride = PaddedStride(kBlockKeys);
  const int64_t staged = kStepKeys * PaddedStride(std::max(call.key_size, call.value_size));
  staged_ = scratch_.Reserve(staged + count * query_stride + (count + 2 * heads) * stride);
  queries_ = {staged_ + staged, query_stride};
  logits_ = {queries_[count], stride};
  key_scales_ = logits_.From(count, 0);
  value_scales_ = key_scales_.From(heads, 0);
  rows_.clear();
  for (int64_t i = 0; i < count; ++i) {
    const Query q = work.QueryAt(call, i);
    rows_.push_back({q, call.KeysOf(q)});
    call.query.Read(problem.IndexOf(q) * call.key_size, call.key_size, queries_[i]);
  }
}

void BlockAttender::Attend(Range keys, const Work& next, Rows<float> partials) {
  const Cache& cache = problem_->cache;
  work_.keys = keys;
  base_ = keys.begin / kBlockKeys * kBlockKeys;
  cache.ForEachPage(work_.batch, keys, [&](Range positions, int64_t place) {
    for (int64_t k = positions.begin; k < positions.end; ++k) {
      indices_[k - base_] = place++ * cache.heads + work_.heads.begin;
    }
  });
  // Spare lanes repeat a key at the edge, so no unfilled place is read.
  const Range steps{StepAt(keys.begin).begin, StepAt(keys.end - 1).end};
  int64_t* const index = indices_;
  std::fill(index + (steps.begin - base_), index + (keys.begin - base_), index[keys.begin - base_]);
  std::fill(index + (keys.end - base_), index + (steps.end - base_), index[keys.end - 1 - base_]);

  const auto after = [&](Range step) {
    return Work{work_.batch, work_.heads, work_.rows, {step.end, keys.end}};
  };
  cache.Visit(cache.keys, [&](const auto* data) {
    ForEachPiece(steps, kStepKeys, [&](Range step) {
      const bool is_last = step.end == steps.end;
      Logits(data, step, is_last ? work_ : after(step), is_last ? cache.values : cache.keys);
    });
  });
  for (int64_t row = 0; row < work_.size(); ++row) Softmax(row, partials[row]);
  cache.Visit(cache.values, [&](const auto* data) {
    ForEachPiece(steps, kStepKeys, [&](Range step) {
      const bool is_last = step.end == steps.end;
      Weigh(data, step, is_last ? next : after(step), is_last ? cache.keys : cache.values,
            partials);
    });
  });
}

void BlockAttender::Aim(const Work& next, CacheSide side, int64_t ticks) {
  const Cache& cache = problem_->cache;
  Lookahead::Run* end = runs_;
  int64_t total = 0;
  const auto add = [&](const void* data, int64_t first, int64_t count, int64_t bytes) {
    const char* begin = static_cast<const char*>(data) + first * bytes;
    *end++ = {begin, begin + count * bytes};
    total += RoundUp(count * bytes, kCacheLine);
  };
  const bool is_whole = next.heads.size() == cache.heads;
  const Range keys = next.keys.Within(StepAt(next.keys.begin));
  cache.ForEachPage(next.batch, keys, [&](Range positions, int64_t place) {
    const int64_t together = is_whole ? positions.size() : 1;
    for (int64_t i = 0; i < positions.size(); i += together) {
      add(side.data, (place + i) * cache.heads + next.heads.begin, together * next.heads.size(),
          side.size * cache.ElementBytes());
    }
    // The values' scales are read with the keys'.
    for (const float* scales : {cache.keys.scales, cache.values.scales}) {
      if (!scales || side.data != cache.keys.data) break;
      add(scales, place * cache.heads, positions.size() * cache.heads, sizeof(float));
    }
  });
  ahead_ = {runs_, end, CeilDiv(total, std::max<int64_t>(ticks, 1))};
}

void BlockAttender::GatherScales(CacheSide side, Range step, Rows<float> to) const {
  for (int64_t k = step.begin - base_; k < step.end - base_; ++k) {
    const float* scales = side.scales + indices_[k];
    for (int64_t head = 0; head < work_.heads.size(); ++head) to[head][k] = scales[head];
  }
}

bool BlockAttender::Sees(Range tile, Range keys) const {
  const Attention& call = problem_->call;
  const bool has_gaps = call.mask.data || call.key_segments;
  return std::any_of(rows_.data() + tile.begin, rows_.data() + tile.end, [&](const Row& row) {
    return has_gaps ? call.SeesAny(row.query, keys) : !row.keys.Within(keys).empty();
  });
}

template <class Function>
PK_INLINE void BlockAttender::ForEachTile(int64_t head, Range step, Function function) const {
  const int64_t count = work_.rows.size();
  ForEachPiece({head * count, (head + 1) * count}, tile_rows_, [&](Range tile) {
    if (Sees(tile, step)) function(tile);
  });
}

template <class T>
void BlockAttender::Logits(const T* keys, Range step, const Work& next, CacheSide next_side) {
  const Cache& cache = problem_->cache;
  const int64_t size = cache.keys.size;
  if (cache.keys.scales) {
    GatherScales(cache.keys, step, key_scales_);
    GatherScales(cache.values, step, value_scales_);
  }
  const auto multiply = [&](const auto* data, auto feature) {
    using Feature = decltype(feature);
    const int64_t words = size * int64_t{sizeof(Feature)} / int64_t{sizeof(float)};
    const int64_t passes = work_.heads.size() * (1 + tiles_) * kStepKeys / (kKeyVectors * kLanes);
    Aim(next, next_side, passes * words);
    for (int64_t head = 0; head < work_.heads.size(); ++head) {
      bool is_staged = false;
      ForEachTile(head, step, [&](Range tile) {
        if (!std::exchange(is_staged, true)) {
          using Word = std::decay_t<decltype(*data)>;
          const Vectors<Word> own{data + head * words, indices_ + (step.begin - base_), words};
          TransposeKeys(own, staged_, ahead_);
        }
        WithConstant<kGemmRows>(tile.size(), [&](auto height) {
          MultiplyKeys<height, Feature>(queries_.From(tile.begin, 0), staged_, words,
                                        logits_.From(tile.begin, step.begin - base_), ahead_);
        });
      });
    }
  };
  if constexpr (std::is_same_v<T, BFloat16> || std::is_same_v<T, Int8>) {
    if (tiles_ <= kMostTilesInPlace && size * sizeof(T) % sizeof(float) == 0) {
      return multiply(reinterpret_cast<const float*>(keys), T{});
    }
  }
  multiply(keys, float{});
}

// It is never inlined, so that every caller gets the same fused operations.
[[gnu::noinline]] void BlockAttender::Softmax(int64_t row, float* partial) const {
  const Attention& call = problem_->call;
  const Cache& cache = problem_->cache;
  float* const statistics = partial + problem_->PeakIndex();
  std::fill(partial, statistics + 2, 0.0F);
  const Range keys = rows_[row].keys.Within(work_.keys);
  if (keys.empty()) return;

  const int64_t head = row / work_.rows.size(), first = keys.begin - base_, end = keys.end - base_;
  const Range lanes{first / kLanes * kLanes, RoundUp(end, kLanes)};
  const float* key_scales = cache.keys.scales ? key_scales_[head] : nullptr;
  const float* value_scales = cache.values.scales ? value_scales_[head] : nullptr;
  const float unit = cache.type == Stored::kFloat8 ? kFloat8Step : 1;
  const float scale = call.scale * unit, cap = call.soft_cap;
  float* const logits = logits_[row];
  for (int64_t k = lanes.begin; k < lanes.end; k += kLanes) {
    F32 scaled = Load(logits + k) * scale;
    if (key_scales) scaled *= Load(key_scales + k);
    Store(logits + k, cap == 0 ? scaled : cap * Tanh(scaled * (1 / cap)));
  }
  if (call.NeedsAdjusting()) call.Adjust(rows_[row].query, keys, logits + first, 1);
  std::fill(logits + lanes.begin, logits + first, -kInfinity);
  std::fill(logits + end, logits + lanes.end, -kInfinity);

  F32 peaks = Splat(-kInfinity), totals = {};
  for (int64_t k = lanes.begin; k < lanes.end; k += kLanes) peaks = Max(Load(logits + k), peaks);
  statistics[0] = MaxLane(peaks);
  const F32 shift = FinitePeak(Splat(statistics[0]));
  for (int64_t k = lanes.begin; k < lanes.end; k += kLanes) {
    const F32 weights = Exp(Load(logits + k) - shift);
    totals += weights;
    Store(logits + k, value_scales ? weights * unit * Load(value_scales + k) : weights);
  }
  statistics[1] = SumLanes(totals);
}

template <class T>
void BlockAttender::Weigh(const T* values, Range step, const Work& next, CacheSide next_side,
                          Rows<float> partials) {
  const int64_t size = problem_->cache.values.size, width = RoundUp(size, kLanes);
  const bool is_in_place = tiles_ <= kMostTilesInPlace && size % kGemmColumns == 0;
  const Range keys = step.Within(work_.keys);
  const int64_t passes = work_.heads.size() * (tiles_ + !is_in_place);
  const int64_t pieces = CeilDiv(size, kGemmColumns);
  Aim(next, next_side, passes * pieces * keys.size());
  for (int64_t head = 0; head < work_.heads.size(); ++head) {
    const Vectors<T> own{values + head * size, indices_ + (step.begin - base_), size};
    bool is_staged = false;
    ForEachTile(head, step, [&](Range tile) {
      if (is_in_place) return WeighTile(own, step, tile, partials);
      for (int64_t k = keys.begin - step.begin; !is_staged && k < keys.end - step.begin; ++k) {
        ahead_.Tick(pieces);
        for (int64_t i = 0; i < size; i += kLanes) {
          Store(staged_ + k * width + i, LoadSome(own[k] + i, size - i));
        }
      }
      is_staged = true;
      WeighTile(Vectors<float>{staged_, kInOrder.data(), width}, step, tile, partials);
    });
  }
}

// A weight of 0 would not remove a NaN, so each row takes alone the keys that not all of them see.
template <class T>
void BlockAttender::WeighTile(Vectors<T> values, Range step, Range tile, Rows<float> partials) {
  const auto add = [&](int64_t row, int64_t rows, Range keys) {
    AddAllValues(logits_.From(row, step.begin - base_), values,
                 {keys.begin - step.begin, keys.end - step.begin}, rows, partials.From(row, 0),
                 ahead_);
  };
  const auto add_each = [&](Range keys) {
    for (int64_t row = tile.begin; row < tile.end && !keys.empty(); ++row) {
      add(row, 1, rows_[row].keys.Within(keys));
    }
  };
  const Range keys = step.Within(work_.keys);
  Range shared = keys;
  for (int64_t row = tile.begin; row < tile.end; ++row) shared = shared.Within(rows_[row].keys);
  if (shared.empty()) return add_each(keys);
  add_each({keys.begin, shared.begin});
  add(tile.begin, tile.size(), shared);
  add_each({shared.end, keys.end});
}

}  // namespace portakern
