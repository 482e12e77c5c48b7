// The gated delta rule, and its gradients.
#pragma once

#include "buffers.h"
#include "parallel.h"

namespace portakern {

// The arrays of a call, or their gradients.
struct DeltaArrays {
  Floats query, key;                            // [batch, tokens, key_heads, key_size]
  Floats value;                                 // [batch, tokens, heads, value_size]
  float *log_decay = nullptr, *beta = nullptr;  // [batch, tokens, heads]
  float* state = nullptr;                       // [batch, heads, key_size, value_size]
};

struct DeltaRule {
  DeltaArrays arrays;  // A null state is zeros.
  int64_t batch = 0, tokens = 0, key_heads = 0, heads = 0, key_size = 0, value_size = 0;
  const int32_t* lengths = nullptr;
  float scale = 1;

  int64_t Length(int64_t sequence) const {
    return lengths ? std::clamp<int64_t>(lengths[sequence], 0, tokens) : tokens;
  }
};

// `last_state` may be the rule's own state.
void RunDeltaRule(const Workers& workers, const DeltaRule& rule, Floats out, float* last_state);

void DeltaRuleBackward(const Workers& workers, const DeltaRule& rule, Floats d_out,
                       const float* d_last_state, const DeltaArrays& gradients);

}  // namespace portakern
