// Matmul and the gated MLP, over all the threads.
#pragma once

#include <array>

#include "activation.h"
#include "gemm.h"
#include "parallel.h"
#include "weight.h"

namespace portakern {

// out[rows, weight.columns] = x[rows, weight.rows] * weight. `as_int8` needs a weight that takes
// it, and x not transposed. `out` is never transposed, and is float32 for Into::kAdd.
void Matmul(const Workers& workers, Matrix x, int64_t rows, const Weight& weight, bool as_int8,
            Matrix out, Into into = Into::kOverwrite);

struct Projection {
  Weight weight;
  Matrix out;
};
using Projections = std::array<Projection, 3>;

// Three products of one x, for which the threads meet only once.
void Project(const Workers& workers, Matrix x, int64_t rows, const Projections& parts,
             bool as_int8);

struct GatedWeights {
  Weight gate, up, down;
  Activation activation;
};

void GatedMlp(const Workers& workers, Matrix x, int64_t rows, const GatedWeights& weights,
              bool as_int8, Matrix out);

}  // namespace portakern
