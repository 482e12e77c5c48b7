// Windows that slide over an array [batch, depth, height, width, channels].
#pragma once

#include <array>
#include <cstdint>

namespace portakern {

struct WindowAxis {
  int64_t in = 1, out = 1;  // the sizes of the input and of the result
  int64_t size = 1, stride = 1, dilation = 1;
  int64_t before = 0;  // padding

  // Where a tap of a window lies in the input. Outside [0, in), that is padding.
  int64_t Place(int64_t window, int64_t tap) const {
    return window * stride + tap * dilation - before;
  }
};

struct Windows {
  int64_t batch = 0, channels = 0;
  std::array<WindowAxis, 3> axes;

  int64_t Taps() const { return axes[0].size * axes[1].size * axes[2].size; }
  int64_t InputPixels() const { return axes[0].in * axes[1].in * axes[2].in; }
  int64_t ResultPixels() const { return axes[0].out * axes[1].out * axes[2].out; }
};

}  // namespace portakern
