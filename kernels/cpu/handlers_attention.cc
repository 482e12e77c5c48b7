#include "attention.h"
#include "handlers_mods.h"

namespace portakern {
namespace {

// After query, key and value come the optional operands that the bits of `present` flag, in the
// order of portakern/_backends/cpu/attention.py, then the `saved` arrays of a backward pass, and
// the mods' operands.
class CallReader {
 public:
  CallReader(const Workers& workers, const ffi::RemainingArgs& operands,
             const ffi::Dictionary& attributes, size_t saved)
      : operands_(operands), present_(AttributeOf<int64_t>(attributes, "present")) {
    const ffi::AnyBuffer query = Next(), key = Next(), value = Next();
    Require(query.dimensions().size() == 4 && value.dimensions().size() == 4,
            "expected 4 dimensions");
    Attention& c = call;
    c.batch = query.dimensions()[0];
    c.queries = query.dimensions()[1];
    c.heads = query.dimensions()[2];
    c.key_size = query.dimensions()[3];
    c.keys = value.dimensions()[1];
    c.key_heads = value.dimensions()[2];
    c.value_size = value.dimensions()[3];
    Require(c.key_heads > 0 && c.heads % c.key_heads == 0, "the key heads must divide the heads");
    Require(c.keys <= INT32_MAX, "too many keys");
    c.query = FloatsOf(query);
    c.key = PerKey(key, c.key_size);
    c.value = PerKey(value, c.value_size);
    Require(c.key.type == c.value.type, "the keys and the values must have one type");

    const LogitShape logits{c.batch, c.heads, c.queries, c.keys};
    if (NextIsPresent()) {
      const Operand mask = OperandFrom(Next(), logits);
      Require(mask.is_boolean, "the mask must hold booleans");
      c.mask = mask.As<uint8_t>();
    }
    c.query_lengths = Optional<int32_t>(ffi::S32, {c.batch});
    c.key_lengths = Optional<int32_t>(ffi::S32, {c.batch});
    c.offsets = Optional<int32_t>(ffi::S32, {c.batch});
    c.query_segments = Optional<int32_t>(ffi::S32, {c.batch, c.queries});
    c.key_segments = Optional<int32_t>(ffi::S32, {c.batch, c.keys});
    if (!c.query_segments) c.key_segments = nullptr;
    c.sinks = Optional<float>(ffi::F32, {c.heads});
    c.dropout_seeds = Optional<uint32_t>(ffi::U32, {c.batch, c.heads});
    const float* traced_scale = Optional<float>(ffi::F32, {});
    c.scale = traced_scale ? *traced_scale : AttributeOf<float>(attributes, "scale");
    c.soft_cap = AttributeOf<float>(attributes, "soft_cap");
    constexpr int64_t kFar = int64_t{1} << 60;
    c.window_left = std::clamp(AttributeOf<int64_t>(attributes, "window_left"), -kFar, kFar);
    c.window_right = std::clamp(AttributeOf<int64_t>(attributes, "window_right"), -kFar, kFar);
    c.dropout_threshold = AttributeOf<uint32_t>(attributes, "dropout_threshold");
    c.dropout_scale = AttributeOf<float>(attributes, "dropout_scale");
    c.mods = ModsFrom(operands, index_ + saved, attributes, logits);
    c.ScanMask(workers, mask_rows_);
    c.ScanMaskMod(workers, mod_rows_);
  }

  ffi::AnyBuffer Next() { return OperandOf(operands_, index_++); }

  Floats PerQuery(const ffi::AnyBuffer& buffer, int64_t size) const {
    Require(HasShape(buffer, {call.batch, call.queries, call.heads, size}),
            "expected query's shape");
    return FloatsOf(buffer);
  }

  Floats PerKey(const ffi::AnyBuffer& buffer, int64_t size) const {
    Require(HasShape(buffer, {call.batch, call.keys, call.key_heads, size}),
            "expected key's shape");
    return FloatsOf(buffer);
  }

  AttentionResults ResultsOf(const ffi::AnyBuffer& out, const ffi::AnyBuffer& residual) const {
    return {PerQuery(out, call.value_size),
            Typed<float>(residual, ffi::F32, {call.batch, call.queries, call.heads})};
  }

  AttentionResults NextResults() {
    const ffi::AnyBuffer out = Next();
    return ResultsOf(out, Next());
  }

  Attention call;

 private:
  bool NextIsPresent() { return (std::exchange(present_, present_ >> 1) & 1) != 0; }

  template <class T>
  const T* Optional(ffi::DataType type, std::initializer_list<int64_t> shape) {
    return NextIsPresent() ? Typed<T>(Next(), type, shape) : nullptr;
  }

  const ffi::RemainingArgs& operands_;
  int64_t present_;
  size_t index_ = 0;
  Scratch<MaskRow> mask_rows_;
  Scratch<ModRow> mod_rows_;
};

ffi::Error ForwardHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                          ffi::Dictionary attributes, Result out, Result residual) {
  return RunKernel(pool, [&](const Workers& workers) {
    const CallReader reader(workers, operands, attributes, /*saved=*/0);
    const Attention& call = reader.call;
    const AttentionResults results = reader.ResultsOf(*out, *residual);
    if (call.batch == 0 || call.RowCount() == 0) return;
    const int64_t rows = call.RowCount();
    const bool few = rows <= kMostDecodeRows && call.keys > 2 * rows && !call.Drops();
    (few ? AttendDecode : AttendPrefill)(workers, call, results);
  });
}

// The results after the first three are the operands' gradients. One that is not wanted is empty.
ffi::Error BackwardHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                           ffi::Dictionary attributes, Result d_query, Result d_key, Result d_value,
                           ffi::RemainingRets d_operands) {
  return RunKernel(pool, [&](const Workers& workers) {
    CallReader reader(workers, operands, attributes, /*saved=*/3);
    const Attention& call = reader.call;
    AttentionGradients gradients{
        reader.PerQuery(*d_query, call.key_size), reader.PerKey(*d_key, call.key_size),
        reader.PerKey(*d_value, call.value_size), std::vector<float*>(call.mods.operands.size())};
    for (const Instruction& each : call.mods.score_gradient.instructions()) {
      if (!each.IsAddition()) continue;
      auto result = d_operands.get<ffi::AnyBuffer>(each.numbers[0]);
      Require(result.has_value() && (*result)->element_type() == ffi::F32 &&
                  int64_t((*result)->element_count()) == call.mods.operands[each.numbers[0]].size,
              "an operand's gradient must have the operand's type");
      gradients.operands[each.numbers[0]] = static_cast<float*>((*result)->untyped_data());
    }
    const AttentionResults saved = reader.NextResults();
    AttendBackward(workers, call, saved, reader.PerQuery(reader.Next(), call.value_size),
                   gradients);
  });
}

}  // namespace

PK_HANDLER(portakern_attention, ForwardHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())
PK_HANDLER(
    portakern_attention_backward, BackwardHandler,
    Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().RemainingRets())

}  // namespace portakern
