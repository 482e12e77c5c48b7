// Diagonal linear recurrences, and their gradients.
#pragma once

#include "buffers.h"
#include "parallel.h"

namespace portakern {

// The arrays of a call, or their gradients.
struct LinearArrays {
  Floats decay, x;         // [batch, tokens, channels]
  float* state = nullptr;  // [batch, channels]
};

struct LinearScan {
  LinearArrays arrays;
  int64_t batch = 0, tokens = 0, channels = 0;
  bool reverse = false;
};

void RunLinearScan(const Workers& workers, const LinearScan& scan, Floats out, float* last_state);

// Here the scan's `x` holds every h, which is all that the gradients need of it.
void LinearScanBackward(const Workers& workers, const LinearScan& scan, Floats d_out,
                        const float* d_last_state, const LinearArrays& gradients);

// The arrays of a call, or their gradients. Those of the last four have more dimensions, which the
// caller sums over: a's is [batch, channels, size], and b's and c's [batch, parts, tokens, size].
struct SelectiveArrays {
  Floats x, step;                    // [batch, tokens, channels]
  float* a = nullptr;                // [channels, size]
  float *b = nullptr, *c = nullptr;  // [batch, tokens, size]
  float* state = nullptr;            // [batch, channels, size]
};

struct SelectiveScan {
  SelectiveArrays arrays;
  const int32_t* lengths = nullptr;
  int64_t batch = 0, tokens = 0, channels = 0, size = 0;
};

// `last_state` may be the scan's own state.
void RunSelectiveScan(const Workers& workers, const SelectiveScan& scan, Floats out,
                      float* last_state);

// Each sequence's channels are shared among `parts` tasks.
void SelectiveScanBackward(const Workers& workers, const SelectiveScan& scan, Floats d_out,
                           const float* d_last_state, int64_t parts,
                           const SelectiveArrays& gradients);

}  // namespace portakern
