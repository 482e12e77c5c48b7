#include "attention_panel.h"

#include <cmath>

namespace portakern {

void KeyBlock::Load(const Attention& call, int64_t b, int64_t key_head, Range range) {
  const int64_t key_stride = PaddedStride(call.key_size),
                value_stride = PaddedStride(call.value_size);
  first_ = range.begin;
  keys_ = {scratch_.Reserve(kPanelKeys * (key_stride + value_stride)), key_stride};
  values_ = {keys_[kPanelKeys], value_stride};
  call.CopyKeys(call.key, call.key_size, b, key_head, range, keys_);
  call.CopyKeys(call.value, call.value_size, b, key_head, range, values_);
}

void QueryPanel::Load(const Attention& call, int64_t b, int64_t key_head, Range rows) {
  call_ = &call;
  size_ = rows.size();
  blocks_ = 0;
  moved_ = {};
  any_sees_ = {};
  all_see_ = {0, call.keys};
  for (int64_t lane = 0; lane < lanes(); ++lane) {
    // Spare lanes repeat the last query's limits, with a vector of zeros.
    const Query q = queries_[lane] =
        call.QueryAt(b, key_head, rows.begin + std::min(lane, size_ - 1));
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
  }
  thread_local Scratch<float> scratch;
  const Rows<float> vectors = ReserveQueries(scratch, call.key_size);
  Gather(call.query, call.key_size, vectors);
  // Scaled, a query would no longer be a bfloat16, so in pairs it is the logits that are scaled.
  for (int64_t lane = 0; lane < size_ && !call.InPairs(); ++lane) {
    for (int64_t i = 0; i < call.key_size; i += kLanes) {
      Store(vectors[lane] + i, portakern::Load(vectors[lane] + i) * call.scale);
    }
  }
  TransposeBlock(vectors, ReserveLanes(scaled_queries_, call.key_size), size_, call.key_size);
}

Range QueryPanel::VisibleIn(Range block) const {
  block = block.Within(any_sees_);
  if (block.empty() || !call_->HasGaps()) return block;
  for (int64_t lane = 0; lane < size_; ++lane) {
    if (call_->SeesAny(queries_[lane], block)) return block;
  }
  return {};
}

void QueryPanel::Gather(Floats tensor, int64_t size, Rows<float> to) const {
  for (int64_t lane = 0; lane < size_; ++lane) {
    const int64_t index = call_->IndexOf(queries_[lane]);
    Attention::PrefetchVector(tensor, index + Attention::kTokensAhead * call_->heads, size);
    tensor.Read(index * size, size, to[lane]);
  }
  std::fill(to[size_], to[lanes()], 0.0F);
}

void QueryPanel::Scatter(Rows<const float> from, int64_t size, Floats tensor) const {
  thread_local Scratch<float> scratch;
  const Rows<float> vectors = ReserveQueries(scratch, size);
  TransposeBlock(from, vectors, size, size_);
  for (int64_t lane = 0; lane < size_; ++lane) {
    const int64_t index = call_->IndexOf(queries_[lane]);
    Attention::PrefetchVector(tensor, index + Attention::kTokensAhead * call_->heads, size);
    tensor.Write(index * size, size, vectors[lane]);
  }
}

void QueryPanel::CappedLogits(const KeyBlock& block, Range keys, Rows<float> logits) const {
  const Rows<const float> vectors = block.KeysFrom(keys.begin);
  call_->Multiply({vectors.data, vectors.stride}, {scaled_queries_.data(), kPanelQueries}, logits,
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
