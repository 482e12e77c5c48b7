// The largest value in each window, and its gradient. Padding is -inf.
#pragma once

#include "parallel.h"
#include "windows.h"

namespace portakern {

void MaxPool(const Workers& workers, const Windows& windows, const float* x, float* out);

void MaxPoolBackward(const Workers& workers, const Windows& windows, const float* x,
                     const float* d_out, float* d_x);

}  // namespace portakern
