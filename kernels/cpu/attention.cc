#include "attention.h"

namespace portakern {
namespace {

constexpr int64_t kTaskRows = 256;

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

ModRow ScanMod(const Mods& mods, Query q, Range range) {
  constexpr int64_t kStep = 2048;
  thread_local Scratch<uint8_t> scratch;
  uint8_t* const allowed = scratch.Reserve(RoundUp(range.size(), kLanes));
  ForEachPiece(range, kStep, [&](Range keys) {
    const TileView seen = mods.Run(mods.mask, LogitTile::OfRow(&q, keys));
    auto* const to = reinterpret_cast<int8_t*>(allowed) + (keys.begin - range.begin);
    for (int64_t k = 0; k < keys.size(); k += kLanes) StoreBytes(to + k, seen.At<I32>(0, k));
  });
  ModRow row{Scan(allowed, range.size()), 0, 0};
  for (int64_t i = 0; row.has_gaps && i * row.CellSize() < row.keys.size(); ++i) {
    const Range cell = row.keys.Piece(i, row.CellSize());
    row.shows_any |= uint64_t{!Scan(allowed + cell.begin, cell.size()).keys.empty()} << i;
    row.shows_all |= uint64_t{ShowsAll(allowed, cell)} << i;
  }
  row.keys = {range.begin + row.keys.begin, range.begin + row.keys.end};
  return row;
}

template <class Row>
bool HaveGaps(const Row* rows, int64_t count) {
  // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.UndefReturn): the workers filled every row.
  return std::any_of(rows, rows + count, [](const Row& row) { return row.has_gaps; });
}

}  // namespace

void Attention::ScanMask(const Workers& workers, Scratch<MaskRow>& scratch) {
  if (!mask.data || batch * heads * queries * keys == 0) return;
  const int64_t width = mask.key_stride ? keys : 1;
  const int64_t count = (mask.batch_stride ? batch : 1) * (mask.head_stride ? heads : 1) *
                        (mask.query_stride ? queries : 1);
  MaskRow* rows = scratch.Reserve(count);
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
  if (!HaveGaps(rows, count)) mask = {};
}

void Attention::ScanMaskMod(const Workers& workers, Scratch<ModRow>& scratch) {
  if (mods.mask.empty() || batch * heads * queries * keys == 0) return;
  // Sequences or heads that the mod and KeysOf both treat alike share their rows.
  bool by_batch = query_lengths || key_lengths || offsets || mask_rows.batch_stride;
  bool by_head = mask_rows.head_stride;
  for (const Instruction& each : mods.mask.instructions()) {
    for (int i = 0; each.access >= Access::kElement && i < each.number_count; ++i) {
      by_batch |= mods.operands[each.numbers[i]].batch_stride != 0;
      by_head |= mods.operands[each.numbers[i]].head_stride != 0;
    }
  }
  const int64_t sequences = by_batch ? batch : 1, own_heads = by_head ? heads : 1;
  const int64_t count = RowsOf(sequences - 1).end * own_heads;
  ModRow* const rows = scratch.Reserve(count);
  const int64_t step = std::clamp<int64_t>(kTaskRows * kTaskRows / keys, 1, kTaskRows);
  workers.Run(workers.ThreadsFor(double(count * keys) / 2), CeilDiv(count, step),
              [&](int64_t task) {
                const Range piece = Range{0, count}.Piece(task, step);
                int64_t b = packed ? 0 : piece.begin / own_heads / queries;
                for (int64_t i = piece.begin; i < piece.end; ++i) {
                  while (i / own_heads >= RowsOf(b).end) ++b;
                  const Query q{b, i / own_heads - RowsOf(b).begin, i % own_heads};
                  rows[i] = ScanMod(mods, InMods(q), KeysOf(q));
                }
              });
  mod_rows = {rows, by_batch && !packed ? queries * own_heads : 0, by_head, own_heads};
  if (!HaveGaps(rows, count)) mods.mask = {};
}

bool Attention::MaskHides(Query q, Range range) const {
  return mask.data && q.RowOf(mask_rows)->has_gaps &&
         !ShowsAll(q.RowOf(mask), range.Within(KeysOf(q)));
}

bool Attention::ModHides(Query q, Range range) const {
  if (mods.mask.empty()) return false;
  const ModRow& row = *InMods(q).RowOf(mod_rows);
  return row.has_gaps && (row.CellsOf(range.Within(row.keys)) & ~row.shows_all) != 0;
}

bool Attention::SeesAny(Query q, Range range) const {
  range = range.Within(KeysOf(q));
  if (range.empty()) return false;
  if (!mods.mask.empty()) {
    const ModRow& row = *InMods(q).RowOf(mod_rows);
    if (row.has_gaps && (row.CellsOf(range) & row.shows_any) == 0) return false;
  }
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

void Attention::Adjust(Query q, Range range, float* logits) const {
  const int64_t count = range.size();
  const Query in_mods = InMods(q);
  const LogitTile tile = LogitTile::OfRow(&in_mods, range);
  const TileView scores{logits};
  if (!mods.score.empty()) Assign({logits, 0}, tile.shape(), mods.Run(mods.score, tile, &scores));
  if (ModHides(q, range)) HideUnseen({logits, 0}, tile.shape(), mods.Run(mods.mask, tile));
  // By bit masks, because a branch on a random mask is mispredicted half of the time.
  const auto keep_if = [&](int64_t k, bool seen) {
    const uint32_t kept = 0U - seen, hidden = BitCast<uint32_t>(-kInfinity);
    float& logit = logits[k];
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
  for (int64_t k = range.begin; k < range.end; ++k) {
    const int64_t index = KeyIndex(b, k, key_head);
    PrefetchVector(tensor, index + kTokensAhead * key_heads, size);
    tensor.Read(index * size, size, to[k - range.begin]);
  }
}

}  // namespace portakern
