#include "attention_panel.h"

#include <cmath>

namespace portakern {
namespace {

// One head's vectors from number `first` on, unless they need a copy. Those that span no more
// than L1 cannot evict each other from it.
std::optional<Rows<float>> VectorsOf(Floats tensor, int64_t first, int64_t count, int64_t heads,
                                     int64_t size) {
  constexpr int64_t kL1Floats = 8192;
  if (tensor.type != FloatType::kFloat32 || count * heads * size > kL1Floats) return {};
  // Each head fetches its share of the vectors that come next, as one run.
  const int64_t head = first % heads;
  Attention::PrefetchVector(tensor.From((first - head) * size), heads + head, count * size);
  return Rows<float>{static_cast<float*>(tensor.data) + first * size, heads * size};
}

}  // namespace

void KeyBlock::Load(const Attention& call, int64_t b, int64_t key_head, Range range) {
  const auto read = [&](Floats tensor, int64_t size, Scratch<float>& scratch) {
    const int64_t first = call.KeyIndex(b, range.begin, key_head);
    if (const auto own = VectorsOf(tensor, first, range.size(), call.key_heads, size)) return *own;
    const Rows<float> rows{scratch.Reserve(kPanelKeys * PaddedStride(size)), PaddedStride(size)};
    call.CopyKeys(tensor, size, b, key_head, range, rows);
    return rows;
  };
  first_ = range.begin;
  keys_ = read(call.key, call.key_size, key_scratch_);
  values_ = read(call.value, call.value_size, value_scratch_);
}

void QueryPanel::Load(const Attention& call, int64_t b, int64_t key_head, Range rows) {
  call_ = &call;
  size_ = rows.size();
  blocks_ = 0;
  moved_ = {};
  any_sees_ = {};
  all_see_ = {0, call.keys};
  const int64_t group = call.GroupSize();
  Query q = call.QueryAt(b, key_head, rows.begin);
  for (int64_t lane = 0; lane < lanes(); ++lane) {
    // Spare lanes repeat the last query's limits, with a vector of zeros.
    queries_[lane] = q;
    const Range keys = call.KeysOf(q);
    any_sees_ = any_sees_.Joined(keys);
    all_see_ = all_see_.Within(keys);
    first_keys_[lane] = static_cast<int32_t>(keys.begin);
    end_keys_[lane] = static_cast<int32_t>(keys.end);
    peaks[lane] = call.SinkOf(q);
    totals[lane] = peaks[lane] == -kInfinity ? 0 : 1;
    if (call.dropout_seeds) {
      seeds_[lane] = Combine(call.dropout_seeds[b * call.heads + q.head],
                             static_cast<uint32_t>(call.PositionOf(q)));
    }
    if (lane + 1 < size_ && ++q.head == (key_head + 1) * group) q.head -= group, ++q.index;
  }
  vectors = Gather(call.query, call.key_size, vector_scratch_);
  const Rows<float> scaled = ReserveLanes(scaled_queries_, call.key_size);
  TransposeBlock(vectors, scaled, size_, call.key_size);
  // Scaled, a query would no longer be a bfloat16, so in pairs it is the logits that are scaled.
  if (call.InPairs() || call.scale == 1) return;
  Update(scaled, {call.key_size, lanes()}, {scaled.data, scaled.stride},
         [scale = call.scale](F32 query, F32) { return query * scale; });
}

Range QueryPanel::VisibleIn(Range block) const {
  block = block.Within(any_sees_);
  if (block.empty() || !call_->HasGaps()) return block;
  for (int64_t lane = 0; lane < size_; ++lane) {
    if (call_->SeesAny(queries_[lane], block)) return block;
  }
  return {};
}

std::optional<Rows<float>> QueryPanel::InPlace(Floats tensor, int64_t size) const {
  if (size_ % kLanes != 0 || size % kLanes != 0 || call_->heads != call_->key_heads) return {};
  return VectorsOf(tensor, call_->IndexOf(queries_[0]), size_, call_->heads, size);
}

Rows<const float> QueryPanel::Gather(Floats tensor, int64_t size, Scratch<float>& scratch) const {
  if (const auto own = InPlace(tensor, size)) return *own;
  const Rows<float> to = ReserveQueries(scratch, size);
  for (int64_t lane = 0; lane < size_; ++lane) {
    const int64_t index = call_->IndexOf(queries_[lane]);
    Attention::PrefetchVector(tensor, index + Attention::kTokensAhead * call_->heads, size);
    tensor.Read(index * size, size, to[lane]);
  }
  std::fill(to[size_], to[lanes()], 0.0F);
  return to;
}

void QueryPanel::Scatter(Rows<const float> from, int64_t size, Floats tensor) const {
  if (const auto own = InPlace(tensor, size)) return TransposeBlock(from, *own, size, size_);
  thread_local Scratch<float> scratch;
  const Rows<float> rows = ReserveQueries(scratch, size);
  TransposeBlock(from, rows, size, size_);
  for (int64_t lane = 0; lane < size_; ++lane) {
    const int64_t index = call_->IndexOf(queries_[lane]);
    Attention::PrefetchVector(tensor, index + Attention::kTokensAhead * call_->heads, size);
    tensor.Write(index * size, size, rows[lane]);
  }
}

void QueryPanel::CappedLogits(const KeyBlock& block, Range keys, Rows<float> logits) const {
  const Rows<const float> rows = block.KeysFrom(keys.begin);
  call_->Multiply({rows.data, rows.stride}, {scaled_queries_.data(), kPanelQueries}, logits,
                  keys.size(), call_->key_size, size_, Into::kOverwrite);
  const float cap = call_->soft_cap, scale = call_->InPairs() ? call_->scale : 1;
  if (cap == 0 && scale == 1) return;
  for (int64_t k = 0; k < keys.size(); ++k) {
    for (int64_t lane = 0; lane < size_; lane += kLanes) {
      const F32 scaled = portakern::Load(logits[k] + lane) * scale;
      Store(logits[k] + lane, cap == 0 ? scaled : cap * Tanh(scaled * (1 / cap)));
    }
  }
}

void QueryPanel::HideGaps(Range keys, Rows<float> logits) const {
  const Attention& call = *call_;
  const auto any = [&](auto hides) {
    return std::any_of(queries_, queries_ + size_, [&](Query q) { return (call.*hides)(q, keys); });
  };
  const bool mask_hides = call.mask.data && any(&Attention::MaskHides);
  const bool mod_hides = !call.mods.mask.empty() && any(&Attention::ModHides);
  ForEachTile(keys, [&](const LogitTile& tile, int64_t first) {
    alignas(kCacheLine) float room[kModKeys * kPanelQueries];
    const Rows<float> to = logits.From(first, 0);
    const Operand mask{call.mask.With<const void>(call.mask.data), /*is_boolean=*/true};
    if (mask_hides) HideUnseen(to, tile.shape(), tile.Elements(mask, room));
    if (mod_hides) HideUnseen(to, tile.shape(), call.mods.Run(call.mods.mask, tile));
  });
  for (int64_t lane = 0; call.key_segments && lane < size_; lane += kLanes) {
    const int64_t b = queries_->batch;
    I32 own;
    for (int i = 0; i < kLanes; ++i) {
      own[i] = call.query_segments[b * call.queries + queries_[lane + i].index];
    }
    for (int64_t k = 0; k < keys.size(); ++k) {
      const I32 is_seen = own == call.key_segments[b * call.keys + keys.begin + k];
      Store(logits[k] + lane, is_seen ? portakern::Load(logits[k] + lane) : Splat(-kInfinity));
    }
  }
}

void QueryPanel::DropoutFactors(Range keys, Rows<float> factors) const {
  const Attention& call = *call_;
  if (!call.dropout_seeds) {
    return ForEachTile(keys, [&](const LogitTile& tile, int64_t first) {
      Assign(factors.From(first, 0), tile.shape(), call.mods.Run(call.mods.dropout, tile));
    });
  }
  const uint32_t threshold = call.dropout_threshold;
  const F32 scale = Splat(call.dropout_scale);
  for (int64_t k = 0; k < keys.size(); ++k) {
    for (int64_t lane = 0; lane < size_; lane += kLanes) {
      const U32 hash = Combine(Read<U32>(seeds_ + lane), static_cast<uint32_t>(keys.begin + k));
      Store(factors[k] + lane, hash >= threshold ? scale : F32{});
    }
  }
}

void QueryPanel::Adjust(Range keys, Rows<float> logits) const {
  if (const Mods& mods = call_->mods; !mods.score.empty()) {
    ForEachTile(keys, [&](const LogitTile& tile, int64_t first) {
      const TileView scores{logits[first], logits.stride};
      Assign(logits.From(first, 0), tile.shape(), mods.Run(mods.score, tile, &scores));
    });
  }
  if (call_->HasGaps()) HideGaps(keys, logits);
  if (all_see_.begin <= keys.begin && keys.end <= all_see_.end) return;
  for (int64_t lane = 0; lane < size_; lane += kLanes) {
    const I32 first = Read<I32>(first_keys_ + lane), end = Read<I32>(end_keys_ + lane);
    for (int64_t k = 0; k < keys.size(); ++k) {
      const I32 key = Splat(static_cast<int32_t>(keys.begin + k));
      const F32 from_first = key >= first ? portakern::Load(logits[k] + lane) : Splat(-kInfinity);
      Store(logits[k] + lane, key < end ? from_first : Splat(-kInfinity));
    }
  }
}

void QueryPanel::UpdateSoftmax(Rows<float> logits, int64_t keys, Rows<float> sums, int64_t size) {
  using portakern::Load;
  if (++blocks_ % kMostAdditions == 0) MoveSums(sums, size);
  for (int64_t lane = 0; lane < size_; lane += kLanes) {
    const F32 old_peak = Load(peaks + lane);
    F32 peak = old_peak, other = old_peak;  // two chains hide the latency
    for (int64_t k = 0; k < keys; k += 2) {
      peak = Max(peak, Load(logits[k] + lane));
      other = Max(other, Load(logits[std::min(k + 1, keys - 1)] + lane));
    }
    peak = Max(peak, other);
    const F32 shift = FinitePeak(peak), decay = Exp(old_peak - shift);
    F32 total = {};
    for (int64_t k = 0; k < keys; ++k) {
      const F32 weights = Exp(Load(logits[k] + lane) - shift);
      Store(logits[k] + lane, weights);
      total += weights;
    }
    Store(peaks + lane, peak);
    Store(totals + lane, Load(totals + lane) * decay + total);
    for (int64_t i = 0; i < size; ++i) Store(sums[i] + lane, Load(sums[i] + lane) * decay);
  }
}

void QueryPanel::MoveSums(Rows<float> sums, int64_t size) {
  using portakern::Load;
  if (!moved_.data) {
    moved_ = ReserveSums(moved_scratch_, size + 2, *this);
    std::fill_n(moved_[size + 1], kPanelQueries, -kInfinity);
  }
  for (int64_t lane = 0; lane < size_; lane += kLanes) {
    const F32 peak = Load(peaks + lane),
              decay = Exp(Load(moved_[size + 1] + lane) - FinitePeak(peak));
    Store(moved_[size + 1] + lane, peak);
    for (int64_t i = 0; i <= size; ++i) {
      float* from = (i < size ? sums[i] : totals) + lane;
      Store(moved_[i] + lane, Load(moved_[i] + lane) * decay + Load(from));
      Store(from, F32{});
    }
  }
}

void QueryPanel::FinishSoftmax(Rows<float> sums, int64_t size) {
  if (!moved_.data) return;
  MoveSums(sums, size);
  for (int64_t i = 0; i <= size; ++i) std::copy_n(moved_[i], lanes(), i < size ? sums[i] : totals);
}

}  // namespace portakern
