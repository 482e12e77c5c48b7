#include "attention.h"

namespace portakern {
namespace {

bool ShowsAll(const uint8_t* allowed, Range keys) {
  return keys.empty() || !std::memchr(allowed + keys.begin, 0, keys.size());
}

MaskRow Scan(const uint8_t* allowed, int64_t count) {
  constexpr int64_t kWord = sizeof(uint64_t);
  Range keys{0, count};
  while (keys.size() >= kWord && Read<uint64_t>(allowed + keys.begin) == 0) keys.begin += kWord;
  while (keys.size() >= kWord && Read<uint64_t>(allowed + keys.end - kWord) == 0) keys.end -= kWord;
  while (!keys.empty() && allowed[keys.begin] == 0) ++keys.begin;
  while (!keys.empty() && allowed[keys.end - 1] == 0) --keys.end;
  return {keys, !ShowsAll(allowed, keys)};
}

}  // namespace

void Attention::ScanMask(const Workers& workers, Scratch<MaskRow>& scratch) {
  if (!mask.data || batch * heads * queries * keys == 0) return;
  const int64_t width = mask.key_stride ? keys : 1;
  const int64_t count = (mask.batch_stride ? batch : 1) * (mask.head_stride ? heads : 1) *
                        (mask.query_stride ? queries : 1);
  MaskRow* rows = scratch.Reserve(count);
  constexpr int64_t kTaskRows = 256;
  workers.Run(workers.ThreadsFor(double(count * width) / 8), CeilDiv(count, kTaskRows),
              [&](int64_t task) {
                const Range piece = Range{0, count}.Piece(task, kTaskRows);
                for (int64_t i = piece.begin; i < piece.end; ++i) {
                  rows[i] = Scan(mask.data + i * width, width);
                  if (!mask.key_stride) rows[i].keys.end *= rows[i].keys.empty() ? 0 : keys;
                }
              });
  mask_rows = {rows, mask.batch_stride / width, mask.head_stride / width,
               mask.query_stride / width};
  // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.UndefReturn): the workers filled every row.
  if (std::none_of(rows, rows + count, [](const MaskRow& row) { return row.has_gaps; })) mask = {};
}

bool Attention::Adjusts(Query q, Range range) const {
  if (bias.data || key_segments) return true;
  return mask.data && q.RowOf(mask_rows)->has_gaps &&
         !ShowsAll(q.RowOf(mask), range.Within(KeysOf(q)));
}

bool Attention::SeesAny(Query q, Range range) const {
  range = range.Within(KeysOf(q));
  if (range.empty()) return false;
  if (mask.data) {
    const uint8_t* allowed = q.RowOf(mask);
    uint8_t any = allowed[range.begin * mask.key_stride];
    if (mask.key_stride != 0) {
      for (int64_t k = range.begin; k < range.end; ++k) any |= allowed[k];
    }
    if (any == 0) return false;
  }
  if (!key_segments) return true;
  const int32_t segment = query_segments[q.batch * queries + q.index];
  int32_t matches = 0;
  for (int64_t k = range.begin; k < range.end; ++k) {
    matches += key_segments[q.batch * keys + k] == segment;
  }
  return matches != 0;
}

void Attention::Adjust(Query q, Range range, float* logits, int64_t stride) const {
  const int64_t count = range.size();
  if (bias.data) {
    const float* added = q.RowOf(bias) + range.begin * bias.key_stride;
    for (int64_t k = 0; k < count; ++k) logits[k * stride] += added[k * bias.key_stride];
  }
  // By bit masks, because a branch on a random mask is mispredicted half of the time.
  const auto keep_if = [&](int64_t k, bool seen) {
    const uint32_t kept = 0U - seen, hidden = BitCast<uint32_t>(-kInfinity);
    float& logit = logits[k * stride];
    logit = BitCast<float>((BitCast<uint32_t>(logit) & kept) | (hidden & ~kept));
  };
  if (mask.data) {
    const uint8_t* allowed = q.RowOf(mask) + range.begin * mask.key_stride;
    for (int64_t k = 0; k < count; ++k) keep_if(k, allowed[k * mask.key_stride] != 0);
  }
  if (key_segments) {
    const int32_t segment = query_segments[q.batch * queries + q.index];
    const int32_t* ids = key_segments + q.batch * keys + range.begin;
    for (int64_t k = 0; k < count; ++k) keep_if(k, ids[k] == segment);
  }
}

void Attention::CopyKeys(Floats tensor, int64_t size, int64_t b, int64_t key_head, Range range,
                         Rows<float> to) const {
  constexpr int64_t kKeysAhead = 8;
  const int64_t bytes = size * tensor.ElementBytes();
  for (int64_t k = range.begin; k < range.end; ++k) {
    const int64_t index = KeyIndex(b, k, key_head);
    for (int64_t line = 0; line < bytes; line += kCacheLine) {
      Prefetch(tensor.data, (index + kKeysAhead * key_heads) * bytes + line);
    }
    tensor.Read(index * size, size, to[k - range.begin]);
  }
}

}  // namespace portakern
