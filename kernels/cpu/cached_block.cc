#include "cached_block.h"

#include <array>

#include "attention_panel.h"

namespace portakern {
namespace {

// With more tiles of rows, it pays to expand the keys and values to float32 once.
constexpr int64_t kMostTilesInPlace = 2;

constexpr int64_t kMemoryPage = 4096;

constexpr auto kInOrder = [] {
  std::array<int64_t, kStepKeys> indices{};
  for (int64_t k = 0; k < kStepKeys; ++k) indices[k] = k;
  return indices;
}();

template <class T>
constexpr int kWidening = __builtin_ctz(sizeof(uint32_t) / sizeof(T));

// The whole step that holds a position.
Range StepAt(int64_t position) {
  const int64_t begin = position / kStepKeys * kStepKeys;
  return {begin, begin + kStepKeys};
}

// Even a prefetch waits for its address to be translated. Asked for together, the walks of the
// processor's page tables overlap. The first for a page of the cache fetches what the others need.
void TouchPages(const Cache& cache, int64_t b, Range keys) {
  for (const bool is_first : {true, false}) {
    cache.ForEachPage(b, keys, [&](Range positions, int64_t place) {
      for (const CacheSide& side : {cache.keys, cache.values}) {
        const int64_t bytes = cache.heads * side.size * cache.ElementBytes();
        const int64_t end = is_first ? 1 : positions.size() * bytes;
        for (int64_t at = 0; at < end; at += kMemoryPage) Prefetch(side.data, place * bytes + at);
      }
    });
  }
}

// It must not depend on the batch, since the two routes round differently.
bool SuitsIntegers(const Attention& call, const Cache& cache) {
  return kHasShortDot && cache.type == Stored::kInt8 && call.query.type == FloatType::kBFloat16 &&
         call.key_size % kLanes == 0 && call.key_size <= kMostCodesInASum &&
         call.value_size % kCodeColumns == 0;
}

template <class T, class Ahead>
void AddAllValues(Rows<const float> weights, Vectors<T> values, Range keys, int64_t rows,
                  Rows<float> sums, Ahead ahead) {
  if (keys.empty()) return;
  WithConstant<kGemmRows>(rows, [&](auto height) {
    int64_t column = 0;
    for (; column + kGemmColumns <= values.size; column += kGemmColumns) {
      AddValues<height, kGemmVectors>(weights, values, keys, column, sums, ahead);
    }
    if constexpr (std::is_same_v<T, float>) {
      if (column == values.size) return;
      WithConstant<kGemmVectors - 1>((values.size - column) / kLanes, [&](auto width) {
        AddValues<decltype(height)::value, width>(weights, values, keys, column, sums,
                                                  NoLookahead{});
      });
    }
  });
}

}  // namespace

void BlockAttender::Begin(const CachedAttention& problem, const Work& work) {
  const Attention& call = problem.call;
  problem_ = &problem;
  work_ = work;
  in_integers_ = SuitsIntegers(call, problem.cache);
  const int64_t tiles = CeilDiv(work.rows.size(), kGemmRows);
  has_few_rows_ = tiles <= kMostTilesInPlace;
  tile_rows_ = CeilDiv(work.rows.size(), tiles);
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
    call.query.Read(call.IndexOf(q) * call.key_size, call.key_size, queries_[i]);
    if (in_integers_) rows_.back().query_unit = RoundQuery(queries_[i], call.key_size);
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
  if (has_few_rows_) TouchPages(cache, work_.batch, keys);
  // Spare lanes repeat a key at the edge, so no unfilled place is read.
  const Range steps{StepAt(keys.begin).begin, StepAt(keys.end - 1).end};
  int64_t* const index = indices_;
  std::fill(index + (steps.begin - base_), index + (keys.begin - base_), index[keys.begin - base_]);
  std::fill(index + (keys.end - base_), index + (steps.end - base_), index[keys.end - 1 - base_]);

  cache.Visit(cache.keys, [&](const auto* data) {
    ForEachPiece(steps, kStepKeys, [&](Range step) {
      const bool is_last = step.end == steps.end;
      Logits(data, step, is_last ? work_ : After(step), is_last ? cache.values : cache.keys);
    });
  });
  for (int64_t row = 0; row < work_.size(); ++row) Softmax(row, partials[row]);
  if (in_integers_) return WeighInIntegers(steps, next, partials);
  cache.Visit(cache.values, [&](const auto* data) {
    ForEachPiece(steps, kStepKeys, [&](Range step) {
      const bool is_last = step.end == steps.end;
      Weigh(data, step, is_last ? next : After(step), is_last ? cache.keys : cache.values,
            partials);
    });
  });
}

Rows<const char*> BlockAttender::Aim(const Work& next, CacheSide next_side, CacheSide side) {
  const Cache& cache = problem_->cache;
  const int64_t each = CeilDiv(kStepKeys * side.size * cache.ElementBytes(), kCacheLine);
  const int64_t count = work_.heads.size() * each, bytes = next_side.size * cache.ElementBytes();
  const char** const lines = lines_.Reserve(count);
  int64_t filled = 0;
  const bool is_whole = next.heads.size() == cache.heads;
  const Range keys = next.keys.Within(StepAt(next.keys.begin));
  cache.ForEachPage(next.batch, keys, [&](Range positions, int64_t place) {
    const int64_t together = is_whole ? positions.size() : 1;
    const int64_t run = CeilDiv(together * next.heads.size() * bytes, kCacheLine);
    for (int64_t i = 0; i < positions.size(); i += together) {
      const char* const first = static_cast<const char*>(next_side.data) +
                                ((place + i) * cache.heads + next.heads.begin) * bytes;
      const int64_t taken = std::min(run, count - filled);
      const char** const to = lines + std::exchange(filled, filled + taken);
      for (int64_t line = 0; line < taken; ++line) to[line] = first + line * kCacheLine;
    }
    // The values' scales are read with the keys'.
    for (const float* scales : {cache.keys.scales, cache.values.scales}) {
      if (!scales || next_side.data != cache.keys.data) break;
      const int64_t scale_bytes = positions.size() * cache.heads * int64_t{sizeof(float)};
      for (int64_t i = 0; i < scale_bytes; i += kCacheLine)
        Prefetch(scales + place * cache.heads, i);
    }
  });
  std::fill(lines + filled, lines + count, reinterpret_cast<const char*>(lines));
  return {lines, each};
}

void BlockAttender::GatherScales(CacheSide side, Range step, Rows<float> to) const {
  for (int64_t k = step.begin - base_; k < step.end - base_; ++k) {
    const float* scales = side.scales + indices_[k];
    for (int64_t head = 0; head < work_.heads.size(); ++head) to[head][k] = scales[head];
  }
}

bool BlockAttender::Sees(Range tile, Range keys) const {
  const Attention& call = problem_->call;
  const bool has_gaps = call.HasGaps();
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
  const Rows<const char*> lines =
      has_few_rows_ ? Aim(next, next_side, cache.keys) : Rows<const char*>{};
  const auto multiply = [&](const auto* data, auto feature, auto lookahead_of) {
    using Feature = decltype(feature);
    const int64_t words = size * int64_t{sizeof(Feature)} / int64_t{sizeof(float)};
    for (int64_t head = 0; head < work_.heads.size(); ++head) {
      bool is_staged = false;
      ForEachTile(head, step, [&](Range tile) {
        if (!std::exchange(is_staged, true)) {
          using Word = std::decay_t<decltype(*data)>;
          const Vectors<Word> own{data + head * words, indices_ + (step.begin - base_), words};
          TransposeKeys(own, staged_, lookahead_of(head).Half(0, lines.stride));
        }
        WithConstant<kGemmRows>(tile.size(), [&](auto height) {
          const auto ahead = lookahead_of(head).Half(1, lines.stride);
          const Rows<const float> queries = queries_.From(tile.begin, 0);
          const Rows<float> logits = logits_.From(tile.begin, step.begin - base_);
          if constexpr (std::is_same_v<Feature, Int8>) {
            if (in_integers_)
              return MultiplyKeyCodes<height>(queries, staged_, words, logits, ahead);
          }
          MultiplyKeys<height, Feature>(queries, staged_, words, logits, ahead);
        });
      });
    }
  };
  const auto* const as_words = reinterpret_cast<const float*>(keys);
  if (!has_few_rows_) {
    const auto none = [](int64_t) { return NoLookahead{}; };
    if constexpr (std::is_same_v<T, Int8>) {
      if (in_integers_) return multiply(as_words, T{}, none);
    }
    return multiply(keys, float{}, none);
  }
  if constexpr (std::is_same_v<T, BFloat16> || std::is_same_v<T, Int8>) {
    if (size * sizeof(T) % sizeof(float) == 0) {
      return multiply(as_words, T{}, [&](int64_t head) { return Lookahead{lines[head]}; });
    }
  }
  multiply(keys, float{}, [&](int64_t head) { return Lookahead{lines[head], kWidening<T>}; });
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
  const float scale = call.scale * unit * rows_[row].query_unit, cap = call.soft_cap;
  float* const logits = logits_[row];
  for (int64_t k = lanes.begin; k < lanes.end; k += kLanes) {
    F32 scaled = Load(logits + k) * scale;
    if (key_scales) scaled *= Load(key_scales + k);
    Store(logits + k, cap == 0 ? scaled : cap * Tanh(scaled * (1 / cap)));
  }
  if (!call.mods.score.empty() || call.HasGaps())
    call.Adjust(rows_[row].query, keys, logits + first);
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
  const Range keys = step.Within(work_.keys);
  const Rows<const char*> lines =
      has_few_rows_ ? Aim(next, next_side, problem_->cache.values) : Rows<const char*>{};
  for (int64_t head = 0; head < work_.heads.size(); ++head) {
    const Vectors<T> own{values + head * size, indices_ + (step.begin - base_), size};
    bool is_staged = false;
    ForEachTile(head, step, [&](Range tile) {
      if (has_few_rows_ && size % kGemmColumns == 0) {
        return WeighTile(own, step, tile, partials, Lookahead{lines[head]});
      }
      for (int64_t k = keys.begin - step.begin; !is_staged && k < keys.end - step.begin; ++k) {
        for (int64_t i = 0; i < size; i += kLanes) {
          Store(staged_ + k * width + i, LoadSome(own[k] + i, size - i));
        }
      }
      is_staged = true;
      const Vectors<float> staged{staged_, kInOrder.data(), width};
      // Padding would take the loop past the lines that it has.
      if (!has_few_rows_ || width != size)
        return WeighTile(staged, step, tile, partials, NoLookahead{});
      WeighTile(staged, step, tile, partials, Lookahead{lines[head], kWidening<T>});
    });
  }
}

void BlockAttender::WeighInIntegers(Range steps, const Work& next, Rows<float> partials) {
  const Cache& cache = problem_->cache;
  const auto* const values = static_cast<const Int8*>(cache.values.data);
  const int64_t size = cache.values.size;
  const auto in_block = [&](Range keys) { return Range{keys.begin - base_, keys.end - base_}; };
  for (int64_t row = 0; row < work_.size(); ++row) {
    const Range seen = rows_[row].keys.Within(work_.keys);
    rows_[row].weight_unit = RoundWeights(logits_[row], in_block(steps), in_block(seen));
  }
  ForEachPiece(steps, kStepKeys, [&](Range step) {
    const int64_t first = step.begin - base_;
    const Rows<const char*> lines = step.end == steps.end
                                        ? Aim(next, cache.keys, cache.values)
                                        : Aim(After(step), cache.values, cache.values);
    for (int64_t head = 0; head < work_.heads.size(); ++head) {
      bool is_staged = false;
      ForEachTile(head, step, [&](Range tile) {
        if (!std::exchange(is_staged, true)) {
          PairValues({values + head * size, indices_ + first, size}, staged_);
        }
        WithConstant<kGemmRows>(tile.size(), [&](auto height) {
          AddValueCodes<height>(logits_.From(tile.begin, first / 2), staged_, size,
                                partials.From(tile.begin, 0), Lookahead{lines[head]});
        });
      });
    }
  });
  for (int64_t row = 0; row < work_.size(); ++row) {
    FinishValueSums(partials[row], size, rows_[row].weight_unit);
  }
}

// A weight of 0 would not remove a NaN, so each row takes alone the keys that not all of them see.
template <class T, class Ahead>
void BlockAttender::WeighTile(Vectors<T> values, Range step, Range tile, Rows<float> partials,
                              Ahead ahead) {
  const auto add = [&](int64_t row, int64_t rows, Range keys) {
    AddAllValues(logits_.From(row, step.begin - base_), values,
                 {keys.begin - step.begin, keys.end - step.begin}, rows, partials.From(row, 0),
                 ahead);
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
