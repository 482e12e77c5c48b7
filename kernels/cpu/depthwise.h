// A convolution of each channel with its own taps, and its gradients. Weights are [taps, channels].
#pragma once

#include "buffers.h"
#include "parallel.h"
#include "windows.h"

namespace portakern {

void DepthwiseConv(const Workers& workers, const Windows& windows, Floats x, Floats w, Floats out);

void DepthwiseInputGradient(const Workers& workers, const Windows& windows, Floats d_out, Floats w,
                            Floats d_x);

void DepthwiseWeightGradient(const Workers& workers, const Windows& windows, Floats x, Floats d_out,
                             float* d_w);

}  // namespace portakern
