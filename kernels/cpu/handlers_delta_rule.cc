// The handlers of the gated delta rule. Their operands are the query, key, value, log decay, beta,
// state and lengths. The last two are empty if absent.

#include "delta_rule.h"
#include "handlers.h"

namespace portakern {
namespace {

float* Float32Of(const ffi::AnyBuffer& buffer, std::initializer_list<int64_t> shape) {
  Require(buffer.element_type() == ffi::F32 && HasShape(buffer, shape),
          "a gate or a state is not float32, or does not match the value's shape");
  return static_cast<float*>(buffer.untyped_data());
}

float* StateOf(const ffi::AnyBuffer& buffer, const DeltaRule& rule) {
  return Float32Of(buffer, {rule.batch, rule.heads, rule.key_size, rule.value_size});
}

Floats LikeValue(const ffi::AnyBuffer& buffer, const DeltaRule& rule) {
  Require(HasShape(buffer, {rule.batch, rule.tokens, rule.heads, rule.value_size}),
          "a buffer's shape does not match the value's");
  return FloatsOf(buffer);
}

// The five arrays that have a row for each token. buffer(i) gives the ith.
template <class Buffers>
DeltaArrays TokenArrays(const DeltaRule& rule, Buffers buffer) {
  for (int i = 0; i < 2; ++i) {
    Require(HasShape(buffer(i), {rule.batch, rule.tokens, rule.key_heads, rule.key_size}),
            "the query's and the key's shapes do not match the value's");
  }
  return {FloatsOf(buffer(0)), FloatsOf(buffer(1)), LikeValue(buffer(2), rule),
          Float32Of(buffer(3), {rule.batch, rule.tokens, rule.heads}),
          Float32Of(buffer(4), {rule.batch, rule.tokens, rule.heads})};
}

DeltaRule DeltaRuleOf(const ffi::RemainingArgs& operands, const ffi::Dictionary& attributes) {
  const ffi::AnyBuffer key = OperandOf(operands, 1), value = OperandOf(operands, 2);
  const auto keys = key.dimensions(), values = value.dimensions();
  Require(keys.size() == 4 && values.size() == 4, "the key and the value must have 4 dimensions");
  Require(keys[2] > 0 && values[2] >= keys[2] && values[2] % keys[2] == 0,
          "the key's heads must divide the value's");
  DeltaRule rule{{}, values[0], values[1], keys[2], values[2], keys[3], values[3]};
  rule.scale = AttributeOf<float>(attributes, "scale");
  rule.arrays = TokenArrays(rule, [&](int i) { return OperandOf(operands, i); });
  const ffi::AnyBuffer state = OperandOf(operands, 5), lengths = OperandOf(operands, 6);
  if (state.element_count() > 0) rule.arrays.state = StateOf(state, rule);
  if (lengths.element_count() > 0) {
    Require(lengths.element_type() == ffi::S32 && HasShape(lengths, {rule.batch}),
            "the lengths must be int32 [batch]");
    rule.lengths = static_cast<const int32_t*>(lengths.untyped_data());
  }
  return rule;
}

ffi::Error DeltaRuleHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                            ffi::Dictionary attributes, Result out, Result state) {
  return RunKernel(pool, [&](const Workers& workers) {
    const DeltaRule rule = DeltaRuleOf(operands, attributes);
    RunDeltaRule(workers, rule, LikeValue(*out, rule), StateOf(*state, rule));
  });
}

// The two results' cotangents follow the other operands.
ffi::Error DeltaRuleBackwardHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                    ffi::Dictionary attributes, ffi::RemainingRets results) {
  return RunKernel(pool, [&](const Workers& workers) {
    const auto result = [&](int i) {
      auto buffer = results.get<ffi::AnyBuffer>(i);
      Require(buffer.has_value(), "a result is missing");
      return **buffer;
    };
    const DeltaRule rule = DeltaRuleOf(operands, attributes);
    DeltaArrays gradients = TokenArrays(rule, result);
    gradients.state = StateOf(result(5), rule);
    DeltaRuleBackward(workers, rule, LikeValue(OperandOf(operands, 7), rule),
                      StateOf(OperandOf(operands, 8), rule), gradients);
  });
}

}  // namespace

PK_HANDLER(portakern_delta_rule, DeltaRuleHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_delta_rule_backward, DeltaRuleBackwardHandler, Binding().RemainingRets())

}  // namespace portakern
