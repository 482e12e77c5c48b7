// Dense convolutions in float32, of [batch, depth, height, width, channels] by
// [taps, channels, outputs].
#pragma once

#include "parallel.h"
#include "windows.h"

namespace portakern {

void Conv(const Workers& workers, const Windows& windows, int64_t outputs, const float* x,
          const float* w, float* out);

void ConvInputGradient(const Workers& workers, const Windows& windows, int64_t outputs,
                       const float* d_out, const float* w, float* d_x);

void ConvWeightGradient(const Workers& workers, const Windows& windows, int64_t outputs,
                        const float* x, const float* d_out, float* d_w);

}  // namespace portakern
