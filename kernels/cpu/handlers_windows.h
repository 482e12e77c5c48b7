// Reads windows for the handlers. Inputs and results have three spatial axes, and the attribute
// `windows` holds a size, a stride, a dilation and a padding for each.
#pragma once

#include "handlers.h"
#include "windows.h"

namespace portakern {

inline Windows ReadWindows(const ffi::AnyBuffer& input, const ffi::AnyBuffer& result,
                           const ffi::Dictionary& attributes) {
  const auto in = input.dimensions(), out = result.dimensions();
  Require(in.size() == 5 && out.size() == 5 && in[0] == out[0],
          "an input and its result must be [batch, depth, height, width, channels]");
  const auto numbers = AttributeOf<ffi::Span<const int32_t>>(attributes, "windows");
  Require(numbers.size() == 12, "windows must hold four numbers for each of three axes");
  Windows windows{in[0], in[4], {}};
  double taps = 1;
  for (size_t a = 0; a < 3; ++a) {
    const int32_t* own = numbers.begin() + 4 * a;
    Require(own[0] > 0 && own[1] > 0 && own[2] > 0, "a window's size and steps must be positive");
    windows.axes[a] = {in[a + 1], out[a + 1], own[0], own[1], own[2], own[3]};
    taps *= own[0];
  }
  Require(taps <= std::numeric_limits<int32_t>::max(), "a window is too large");
  return windows;
}

}  // namespace portakern
