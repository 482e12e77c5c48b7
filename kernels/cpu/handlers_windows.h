// What the handlers of windows share. Inputs and results are [batch, *space, channels], and the
// attribute `windows` has a size, a stride, a dilation and a padding for each spatial axis.
#pragma once

#include "handlers.h"
#include "windows.h"

namespace portakern {

inline Windows ReadWindows(const ffi::AnyBuffer& input, const ffi::AnyBuffer& result,
                           const ffi::Dictionary& attributes) {
  const auto in = input.dimensions(), out = result.dimensions();
  const auto numbers = AttributeOf<ffi::Span<const int32_t>>(attributes, "windows");
  const size_t count = numbers.size() / 4;
  Require(count >= 1 && count <= 3 && in.size() == count + 2 && out.size() == count + 2,
          "an input, its result and the windows must have the same 1 to 3 spatial axes");
  Require(in[0] == out[0], "a result has another batch");
  Windows windows{in[0], in.back(), {}};
  double taps = 1;
  for (size_t a = 0; a < count; ++a) {
    const int32_t* own = numbers.begin() + 4 * a;
    Require(own[0] > 0 && own[1] > 0 && own[2] > 0, "a window's size and steps must be positive");
    windows.axes[3 - count + a] = {in[a + 1], out[a + 1], own[0], own[1], own[2], own[3]};
    taps *= own[0];
  }
  Require(taps <= std::numeric_limits<int32_t>::max(), "a window is too large");
  return windows;
}

inline float* Float32Data(const ffi::AnyBuffer& buffer) {
  Require(buffer.element_type() == ffi::F32, "expected a buffer of float32");
  return static_cast<float*>(buffer.untyped_data());
}

}  // namespace portakern
