// The handlers of depthwise convolutions and max pooling.

#include "handlers_windows.h"

#include "depthwise.h"
#include "max_pool.h"

namespace portakern {
namespace {

Windows WindowsOf(const ffi::AnyBuffer& input, const ffi::AnyBuffer& result,
                  const ffi::Dictionary& attributes) {
  const Windows windows = ReadWindows(input, result, attributes);
  Require(result.dimensions().back() == windows.channels, "a result has other channels");
  return windows;
}

Floats TapsOf(const ffi::AnyBuffer& w, const Windows& windows) {
  Require(HasShape(w, {windows.Taps(), windows.channels}), "w must be [taps, channels]");
  return FloatsOf(w);
}

// The operands are x and w.
ffi::Error DepthwiseHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                            ffi::Dictionary attributes, Result out) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer x = OperandOf(operands, 0);
    const Windows windows = WindowsOf(x, *out, attributes);
    DepthwiseConv(workers, windows, FloatsOf(x), TapsOf(OperandOf(operands, 1), windows),
                  FloatsOf(*out));
  });
}

// The operands are the result's cotangent and w.
ffi::Error DepthwiseInputHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                 ffi::Dictionary attributes, Result d_x) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer d_out = OperandOf(operands, 0);
    const Windows windows = WindowsOf(*d_x, d_out, attributes);
    DepthwiseInputGradient(workers, windows, FloatsOf(d_out),
                           TapsOf(OperandOf(operands, 1), windows), FloatsOf(*d_x));
  });
}

// The operands are x and the result's cotangent.
ffi::Error DepthwiseWeightHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                  ffi::Dictionary attributes, Result d_w) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer x = OperandOf(operands, 0), d_out = OperandOf(operands, 1);
    const Windows windows = WindowsOf(x, d_out, attributes);
    DepthwiseWeightGradient(workers, windows, FloatsOf(x), FloatsOf(d_out),
                            Typed<float>(*d_w, ffi::F32, {windows.Taps(), windows.channels}));
  });
}

ffi::Error MaxPoolHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                          ffi::Dictionary attributes, Result out) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer x = OperandOf(operands, 0);
    MaxPool(workers, WindowsOf(x, *out, attributes), Float32Data(x), Float32Data(*out));
  });
}

// The operands are x and the result's cotangent.
ffi::Error MaxPoolBackwardHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                  ffi::Dictionary attributes, Result d_x) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer x = OperandOf(operands, 0), d_out = OperandOf(operands, 1);
    const Windows windows = WindowsOf(x, d_out, attributes);
    Require(d_x->element_count() == x.element_count(), "the gradient's shape does not match x");
    MaxPoolBackward(workers, windows, Float32Data(x), Float32Data(d_out), Float32Data(*d_x));
  });
}

}  // namespace

PK_HANDLER(portakern_depthwise_conv, DepthwiseHandler, Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_depthwise_input_gradient, DepthwiseInputHandler,
           Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_depthwise_weight_gradient, DepthwiseWeightHandler,
           Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_max_pool, MaxPoolHandler, Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_max_pool_backward, MaxPoolBackwardHandler, Binding().Ret<ffi::AnyBuffer>())

}  // namespace portakern
