// RMS and layer normalisation of rows, and their gradients.
#pragma once

#include "buffers.h"
#include "parallel.h"

namespace portakern {

struct Norm {
  Floats x;
  int64_t rows = 0, size = 0;
  Floats scale, bias;  // [size]; their data is null if they are absent
  float epsilon = 0;
  bool centred = false;
};

void Normalise(const Workers& workers, const Norm& norm, Floats out);

// `d_weights` is [2, size]: the scale's gradient, then the bias's.
void NormaliseBackward(const Workers& workers, const Norm& norm, Floats d_out, Floats d_x,
                       float* d_weights);

}  // namespace portakern
