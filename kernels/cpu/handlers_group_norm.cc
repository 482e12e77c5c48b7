// The handlers of group and batch norm. Their first operands are x, and a float32 scale and bias.

#include "group_norm.h"
#include "handlers.h"

namespace portakern {
namespace {

GroupNorm GroupNormOf(const ffi::RemainingArgs& operands, const ffi::Dictionary& attributes) {
  const ffi::AnyBuffer x = OperandOf(operands, 0);
  const auto shape = x.dimensions();
  Require(shape.size() >= 2, "x must have a batch and channels");
  const bool across_batch = AttributeOf<bool>(attributes, "across_batch");
  const int64_t channels = shape.back(), groups = AttributeOf<int64_t>(attributes, "groups");
  Require(groups > 0 && channels % groups == 0, "the groups must divide the channels");
  int64_t rows = 1;
  for (size_t d = across_batch ? 0 : 1; d + 1 < shape.size(); ++d) rows *= shape[d];
  return {FloatsOf(x),
          across_batch ? 1 : shape[0],
          rows,
          channels,
          groups,
          Typed<float>(OperandOf(operands, 1), ffi::F32, {channels}),
          Typed<float>(OperandOf(operands, 2), ffi::F32, {channels}),
          AttributeOf<float>(attributes, "epsilon"),
          AttributeOf<float>(attributes, "ceiling")};
}

void* OfTheTypeOfX(const ffi::AnyBuffer& buffer, const ffi::RemainingArgs& operands) {
  const ffi::AnyBuffer x = OperandOf(operands, 0);
  Require(buffer.element_type() == x.element_type() && buffer.element_count() == x.element_count(),
          "a buffer's type does not match x");
  return buffer.untyped_data();
}

float* StatisticsOf(const ffi::AnyBuffer& buffer, const GroupNorm& norm) {
  return Typed<float>(buffer, ffi::F32, {norm.batch, 2, norm.groups});
}

ffi::Error GroupNormHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                            ffi::Dictionary attributes, Result out, Result statistics) {
  return RunKernel(pool, [&](const Workers& workers) {
    const GroupNorm norm = GroupNormOf(operands, attributes);
    NormaliseGroups(workers, norm, OfTheTypeOfX(*out, operands), StatisticsOf(*statistics, norm));
  });
}

// The result's cotangent follows, and then perhaps the statistics and their cotangent.
ffi::Error GroupNormBackwardHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                    ffi::Dictionary attributes, Result d_x, Result d_weights) {
  return RunKernel(pool, [&](const Workers& workers) {
    const GroupNorm norm = GroupNormOf(operands, attributes);
    const auto if_given = [&](size_t index) {
      return index < operands.size() ? StatisticsOf(OperandOf(operands, index), norm) : nullptr;
    };
    NormaliseGroupsBackward(workers, norm,
                            {OfTheTypeOfX(OperandOf(operands, 3), operands), if_given(4),
                             if_given(5), OfTheTypeOfX(*d_x, operands),
                             Typed<float>(*d_weights, ffi::F32, {norm.batch, 2, norm.channels})});
  });
}

}  // namespace

PK_HANDLER(portakern_group_norm, GroupNormHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_group_norm_backward, GroupNormBackwardHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())

}  // namespace portakern
