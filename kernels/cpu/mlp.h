// activation(x * up + bias) in float32, that times down, and the parts of its gradient.
#pragma once

#include "activation.h"
#include "parallel.h"

namespace portakern {

struct MlpForm {
  int64_t rows, features, hidden, columns;
  Activation activation;
  bool transposed;  // whether the weights are stored as [outputs, inputs]
};

// With a null `down`, `out` gets the hidden values. `kept`, unless it is null, gets the
// activation's inputs.
void Mlp(const Workers& workers, MlpForm form, const float* x, const float* up, const float* bias,
         const float* down, float* out, float* kept);

// The gradient in the activation's inputs.
void MlpHiddenGradient(const Workers& workers, MlpForm form, const float* kept, const float* d_out,
                       const float* down, float* d_kept);

// It is [hidden, columns], however `down` is stored.
void MlpDownGradient(const Workers& workers, MlpForm form, const float* kept, const float* d_out,
                     float* d_down);

}  // namespace portakern
