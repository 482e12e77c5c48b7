// swish(x) @ w and its gradients, for x [..., K] and w [K, N].

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Result = ffi::Result<Floats>;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

ffi::Error forward(Floats x, Floats w, float beta, Result out) {
  const size_t depth = w.dimensions()[0], columns = w.dimensions()[1];
  std::fill_n(out->typed_data(), out->element_count(), 0.0F);
  for (size_t i = 0; i < x.element_count(); ++i) {
    const float value = x.typed_data()[i];
    const float* weights = w.typed_data() + i % depth * columns;
    float* sums = out->typed_data() + i / depth * columns;
    for (size_t n = 0; n < columns; ++n) sums[n] += value * sigmoid(beta * value) * weights[n];
  }
  return ffi::Error::Success();
}

ffi::Error backward(Floats cotangent, Floats x, Floats w, float beta, Result d_x, Result d_w) {
  const size_t depth = w.dimensions()[0], columns = w.dimensions()[1];
  std::fill_n(d_w->typed_data(), d_w->element_count(), 0.0F);
  for (size_t i = 0; i < x.element_count(); ++i) {
    const float value = x.typed_data()[i], gate = sigmoid(beta * value);
    const float* d_out = cotangent.typed_data() + i / depth * columns;
    const size_t row = i % depth * columns;
    float d_swish = 0;
    for (size_t n = 0; n < columns; ++n) {
      d_swish += d_out[n] * w.typed_data()[row + n];
      d_w->typed_data()[row + n] += value * gate * d_out[n];
    }
    d_x->typed_data()[i] = d_swish * gate * (1 + beta * value * (1 - gate));
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    swish_forward, forward,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Attr<float>("beta").Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(swish_backward, backward,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Attr<float>("beta")
                                  .Ret<Floats>()
                                  .Ret<Floats>());
