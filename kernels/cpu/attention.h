// One attention call, and what each of its queries may see.
#pragma once

#include "buffers.h"
#include "gemm.h"
#include "parallel.h"

namespace portakern {

// A [batch, heads, queries, keys] array. A broadcast axis has stride 0.
template <class T>
struct LogitArray {
  T* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
};

// What one row of a mask shows. Causal masks, windows and padding leave no gaps.
struct MaskRow {
  Range keys;  // from the first that it shows to the last
  bool has_gaps;
};

// One query of one head.
struct Query {
  int64_t batch, index, head;

  template <class T>
  T* RowOf(const LogitArray<T>& array) const {
    return array.data + batch * array.batch_stride + head * array.head_stride +
           index * array.query_stride;
  }
};

// Tensors are [batch, length, heads, size]. An absent argument is a null pointer.
struct Attention {
  int64_t batch = 0, queries = 0, keys = 0, heads = 0, key_heads = 0, key_size = 0, value_size = 0;
  Floats query, key, value;
  LogitArray<const float> bias;
  LogitArray<const uint8_t> mask;
  LogitArray<const MaskRow> mask_rows;  // from ScanMask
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
  int64_t IndexOf(Query q) const { return (q.batch * queries + q.index) * heads + q.head; }
  int64_t KeyIndex(int64_t b, int64_t position, int64_t key_head) const {
    return (b * keys + position) * key_heads + key_head;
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
    return seen.empty() ? Range{} : seen;
  }

  // Reads each row of the mask once, so that KeysOf follows it. A mask with no gaps then has
  // nothing more to say, and is dropped.
  void ScanMask(const Workers& workers, Scratch<MaskRow>& scratch);

  // Whether the mask and the segments let the query see any of the keys.
  bool SeesAny(Query q, Range range) const;

  // Adds the bias, and puts -inf where the mask or the segments hide a key.
  void Adjust(Query q, Range range, float* logits, int64_t stride) const;
  bool NeedsAdjusting() const { return bias.data || mask.data || key_segments; }
  // Whether Adjust would change any of these logits.
  bool Adjusts(Query q, Range range) const;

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

// Few queries, with no dropout: the keys fill the lanes, and are shared out among the threads.
constexpr int64_t kMostDecodeRows = 8;
void AttendDecode(const Workers& workers, const Attention& call, AttentionResults results);

struct AttentionGradients {
  Floats query, key, value;
};

void AttendBackward(const Workers& workers, const Attention& call, AttentionResults saved,
                    Floats d_out, AttentionGradients gradients);

// `d_bias` has the bias's shape, and `bias_size` elements.
void AttendBiasBackward(const Workers& workers, const Attention& call, AttentionResults saved,
                        Floats d_out, float* d_bias, int64_t bias_size);

}  // namespace portakern
