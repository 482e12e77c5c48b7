// Group normalisation and its gradients. Batch norm is the case of one example, with a group for
// each channel.
#pragma once

#include "buffers.h"
#include "parallel.h"

namespace portakern {

struct GroupNorm {
  Floats x;  // [batch, rows, channels]; the result and the cotangents have its type
  int64_t batch = 0, rows = 0, channels = 0, groups = 0;
  const float *scale = nullptr, *bias = nullptr;  // [channels]
  float epsilon = 0;
  float ceiling = 0;  // if it is positive, the result is clamped between 0 and this
};

// `statistics` is [batch, 2, groups]: the means, then the variances.
void NormaliseGroups(const Workers& workers, const GroupNorm& norm, void* out, float* statistics);

struct GroupNormGradients {
  const void* d_out = nullptr;
  const float* statistics = nullptr;    // null if they are to be computed again
  const float* d_statistics = nullptr;  // null if it is zero
  void* d_x = nullptr;
  float* d_weights = nullptr;  // [batch, 2, channels]: the scale's gradient, then the bias's
};

void NormaliseGroupsBackward(const Workers& workers, const GroupNorm& norm,
                             const GroupNormGradients& gradients);

}  // namespace portakern
