// 3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3), which takes 16 products in place of 36.
#pragma once

#include "parallel.h"
#include "windows.h"

namespace portakern {

// Whether the functions below take the convolution, and are faster than those of conv.h.
bool TakesWinograd(const Windows& windows, int64_t outputs);

void WinogradConv(const Workers& workers, const Windows& windows, int64_t outputs, const float* x,
                  const float* w, float* out);

void WinogradInputGradient(const Workers& workers, const Windows& windows, int64_t outputs,
                           const float* d_out, const float* w, float* d_x);

void WinogradWeightGradient(const Workers& workers, const Windows& windows, int64_t outputs,
                            const float* x, const float* d_out, float* d_w);

}  // namespace portakern
