// One attention call, and what each of its queries may see.
#pragma once

#include "mods.h"
#include "parallel.h"

namespace portakern {

// What one row of a mask shows. Causal masks, windows and padding leave no gaps.
struct MaskRow {
  Range keys;  // from the first that it shows to the last
  bool has_gaps;
};

// A mask_mod's row is not kept. With gaps, its keys are cut into up to 64 cells, a bit for each.
struct ModRow : MaskRow {
  uint64_t shows_any, shows_all;

  int64_t CellSize() const { return RoundUp(CeilDiv(keys.size(), 64), 16); }
  // Those that hold any of the range, which lies within `keys`.
  uint64_t CellsOf(Range range) const {
    if (range.empty()) return 0;
    const int64_t size = CellSize();
    const uint64_t from_first = UINT64_MAX << (range.begin - keys.begin) / size;
    return from_first & UINT64_MAX >> (63 - (range.end - 1 - keys.begin) / size);
  }
};

// Tensors are [batch, length, heads, size]. An absent argument is a null pointer.
struct Attention {
  int64_t batch = 0, queries = 0, keys = 0, heads = 0, key_heads = 0, key_size = 0, value_size = 0;
  Floats query, key, value;
  const Range* packed = nullptr;  // each sequence's rows, where all share one axis of queries
  Mods mods;
  LogitArray<const uint8_t> mask;
  LogitArray<const MaskRow> mask_rows;  // from ScanMask
  LogitArray<const ModRow> mod_rows;    // from ScanMaskMod
  const int32_t *query_lengths = nullptr, *key_lengths = nullptr, *offsets = nullptr;
  const int32_t *query_segments = nullptr, *key_segments = nullptr;
  const float* sinks = nullptr;
  const uint32_t* dropout_seeds = nullptr;
  float scale = 1, soft_cap = 0;              // a cap of 0 is none
  int64_t window_left = 0, window_right = 0;  // being causal is a right side of 0
  uint32_t dropout_threshold = 0;
  float dropout_scale = 1;

  int64_t GroupSize() const { return heads / key_heads; }

  // The queries that share a key head are its "rows", numbered by index and then by head.
  int64_t RowCount() const { return queries * GroupSize(); }
  Query QueryAt(int64_t b, int64_t key_head, int64_t row) const {
    return {b, row / GroupSize(), key_head * GroupSize() + row % GroupSize()};
  }

  // Indices of vectors within the tensors.
  int64_t IndexOf(Query q) const { return (RowsOf(q.batch).begin + q.index) * heads + q.head; }
  int64_t KeyIndex(int64_t b, int64_t position, int64_t key_head) const {
    return (b * keys + position) * key_heads + key_head;
  }

  Range RowsOf(int64_t b) const {
    return packed ? packed[b] : Range{b * queries, (b + 1) * queries};
  }
  // The query as the mods' operands count it.
  Query InMods(Query q) const {
    return {q.batch, q.index + (packed ? packed[q.batch].begin : 0), q.head};
  }

  int64_t PositionOf(Query q) const { return q.index + (offsets ? offsets[q.batch] : 0); }
  float SinkOf(Query q) const { return sinks ? sinks[q.head] : -kInfinity; }

  // Lengths and offsets are data, so this is where they are clamped.
  Range KeysOf(Query q) const {
    if (query_lengths && q.index >= query_lengths[q.batch]) return {};
    const int64_t length = key_lengths ? std::min<int64_t>(key_lengths[q.batch], keys) : keys;
    const Range window{PositionOf(q) - window_left, PositionOf(q) + window_right + 1};
    Range seen = window.Within({0, length});
    if (mask_rows.data) seen = seen.Within(q.RowOf(mask_rows)->keys);
    if (mod_rows.data) seen = seen.Within(InMods(q).RowOf(mod_rows)->keys);
    return seen.empty() ? Range{} : seen;
  }

  // Reads each row of the mask once, so that KeysOf follows it. A mask with no gaps then has
  // nothing more to say, and is dropped.
  void ScanMask(const Workers& workers, Scratch<MaskRow>& scratch);

  // The same for the mask_mod.
  void ScanMaskMod(const Workers& workers, Scratch<ModRow>& scratch);

  // Whether the masks or the segments hide any keys that KeysOf gives.
  bool HasGaps() const { return mask.data || !mods.mask.empty() || key_segments; }
  // False only if they let the query see none of the keys.
  bool SeesAny(Query q, Range range) const;
  // Whether the mask, or the mask_mod, may have a gap among these keys.
  bool MaskHides(Query q, Range range) const;
  bool ModHides(Query q, Range range) const;

  // Applies the score_mod, and puts -inf in the gaps. `logits` has room for whole vectors.
  void Adjust(Query q, Range range, float* logits) const;

  bool Drops() const { return dropout_seeds || !mods.dropout.empty(); }

  // As Gemm. bfloat16 tensors are multiplied as such if the processor can, so the softmax's weights
  // and their gradients are then rounded, as they are on accelerators.
  template <class... Arguments>
  void Multiply(LeftOperand left, Rows<const float> right, Arguments... arguments) const {
    InPairs() ? RoundedGemm(left, right, arguments...) : Gemm(left, right, arguments...);
  }
  bool InPairs() const {
    const auto is_narrow = [](Floats tensor) { return tensor.type == FloatType::kBFloat16; };
    return is_narrow(query) && is_narrow(key) && is_narrow(value) && HasPairDot();
  }

  // A head's vectors lie apart, in runs that are too short for the processor to follow.
  static void PrefetchVector(Floats tensor, int64_t index, int64_t size) {
    const int64_t bytes = size * tensor.ElementBytes();
    for (int64_t line = 0; line < bytes; line += kCacheLine) {
      Prefetch(tensor.data, index * bytes + line);
    }
  }
  static constexpr int64_t kTokensAhead = 8;

  // Copies keys or values to float32 rows, padded with zeros to whole vectors.
  void CopyKeys(Floats tensor, int64_t size, int64_t b, int64_t key_head, Range range,
                Rows<float> to) const;

  double Cycles(int64_t keys_seen) const {
    return double(batch * queries * heads) * double(keys_seen) * double(key_size + value_size) / 8;
  }
};

struct AttentionResults {
  Floats out;
  float* residual;  // [batch, queries, heads]
};

// Many queries for each key head: they fill a vector's lanes.
void AttendPrefill(const Workers& workers, const Attention& call, AttentionResults results);

// Few queries and more keys, with no dropout: the keys fill the lanes, and the threads share them.
constexpr int64_t kMostDecodeRows = 8;
void AttendDecode(const Workers& workers, const Attention& call, AttentionResults results);

struct AttentionGradients {
  Floats query, key, value;
  std::vector<float*> operands;  // for each of the mods', or null
};

void AttendBackward(const Workers& workers, const Attention& call, AttentionResults saved,
                    Floats d_out, const AttentionGradients& gradients);

}  // namespace portakern
