// What the ops of a decoding step add to a product: the norm before it, and the sums after it.
// Each rounds as the separate op does, so fusing changes no bit.
#pragma once

#include "buffers.h"
#include "parallel.h"

namespace portakern {

// The RMS norm of x, which has no gaps between its rows, in x's own type. It lives in `scratch`.
Matrix Normed(const Workers& workers, Matrix x, int64_t rows, Floats scale, float epsilon,
              Scratch<float>& scratch);

// out += addend, where `out` has no gaps between its rows. A stride of 0 repeats the addend's row.
void AddRows(Matrix out, int64_t rows, Matrix addend);

}  // namespace portakern
