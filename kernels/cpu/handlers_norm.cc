// The handlers of the norms. Their operands are x, the scale and the bias, each empty if absent.

#include "handlers.h"
#include "norm.h"

namespace portakern {
namespace {

Floats VectorOf(const ffi::AnyBuffer& buffer, int64_t size) {
  if (buffer.element_count() == 0) return {};
  Require(HasShape(buffer, {size}), "a norm's weights must match the last axis of x");
  return FloatsOf(buffer);
}

float EpsilonOf(const ffi::AnyBuffer& buffer) {
  Require(buffer.element_count() == 1 && buffer.element_type() == ffi::F32,
          "epsilon must be one float32");
  return *static_cast<const float*>(buffer.untyped_data());
}

Norm NormOf(const ffi::RemainingArgs& operands, const ffi::Dictionary& attributes) {
  const ffi::AnyBuffer x = OperandOf(operands, 0);
  Require(x.dimensions().size() >= 1, "x must not be a scalar");
  const int64_t size = x.dimensions().back();
  return {FloatsOf(x),
          size == 0 ? 0 : static_cast<int64_t>(x.element_count()) / size,
          size,
          VectorOf(OperandOf(operands, 1), size),
          VectorOf(OperandOf(operands, 2), size),
          EpsilonOf(OperandOf(operands, 3)),
          AttributeOf<bool>(attributes, "centred")};
}

Floats LikeX(const ffi::AnyBuffer& buffer, const Norm& norm) {
  Require(static_cast<int64_t>(buffer.element_count()) == norm.rows * norm.size,
          "a buffer's shape does not match x");
  return FloatsOf(buffer);
}

ffi::Error NormHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                       ffi::Dictionary attributes, Result out) {
  return RunKernel(pool, [&](const Workers& workers) {
    const Norm norm = NormOf(operands, attributes);
    Normalise(workers, norm, LikeX(*out, norm));
  });
}

// The result's cotangent follows the other operands.
ffi::Error NormBackwardHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                               ffi::Dictionary attributes, Result d_x, Result d_weights) {
  return RunKernel(pool, [&](const Workers& workers) {
    const Norm norm = NormOf(operands, attributes);
    Require(HasShape(*d_weights, {2, norm.size}) && d_weights->element_type() == ffi::F32,
            "the weights' gradients must be float32 [2, size]");
    NormaliseBackward(workers, norm, LikeX(OperandOf(operands, 4), norm), LikeX(*d_x, norm),
                      static_cast<float*>(d_weights->untyped_data()));
  });
}

}  // namespace

PK_HANDLER(portakern_norm, NormHandler, Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_norm_backward, NormBackwardHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())

}  // namespace portakern
