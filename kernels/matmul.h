// Matmul and the gated MLP, over all the threads.
#pragma once

#include "parallel.h"
#include "weight.h"

namespace portakern {

enum class Activation { kSilu, kGelu, kGeluExact, kRelu };

// out[rows, columns] = x[rows, weight.rows] * weight. `as_int8` needs a quantized weight.
void Matmul(const Workers& workers, Floats x, int64_t rows, const Weight& weight, bool as_int8,
            Floats out);

struct GatedWeights {
  Weight gate, up, down;
  Activation activation;
};

void GatedMlp(const Workers& workers, Floats x, int64_t rows, const GatedWeights& weights,
              bool as_int8, Floats out);

}  // namespace portakern
