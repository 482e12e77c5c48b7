// activation(x * up + bias) * down in float32, and the parts of its gradient.
#pragma once

#include "activation.h"
#include "parallel.h"

namespace portakern {

struct MlpSizes {
  int64_t rows, features, hidden, columns;
};

// `kept`, unless it is null, gets the activation's inputs.
void Mlp(const Workers& workers, MlpSizes sizes, Activation activation, const float* x,
         const float* up, const float* bias, const float* down, float* out, float* kept);

// The gradient in the activation's inputs.
void MlpHiddenGradient(const Workers& workers, MlpSizes sizes, Activation activation,
                       const float* kept, const float* d_out, const float* down, float* d_kept);

void MlpDownGradient(const Workers& workers, MlpSizes sizes, Activation activation,
                     const float* kept, const float* d_out, float* d_down);

}  // namespace portakern
