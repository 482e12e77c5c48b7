// Joins the shares of the keys that decode.cu took apart, weighting each by its softmax's sum.
// A block takes one head of one query, and a thread one element.
#include <values.cuh>

struct Arguments {
  const float* shares;     // [splits, heads of all the queries, value size]
  const float* residuals;  // [splits, heads of all the queries]; -inf where no key was seen
  u16* result;
  float* residual;
};

extern "C" __global__ void merge(const __grid_constant__ Arguments arguments) {
  const i64 head = blockIdx.x;
  if (threadIdx.x >= kValueSize) return;
  float top = -1e30F;
  for (i64 split = 0; split < kSplits; ++split) {
    top = fmaxf(top, arguments.residuals[split * kAllHeads + head]);
  }
  float mass = 0, value = 0;
#pragma unroll 8
  for (i64 split = 0; split < kSplits; ++split) {
    const i64 place = split * kAllHeads + head;
    const float weight = expf(arguments.residuals[place] - top);
    mass += weight;
    value += weight * arguments.shares[place * kValueSize + threadIdx.x];
  }
  arguments.result[head * kValueSize + threadIdx.x] = narrow(mass == 0 ? 0 : value / mass);
  if (threadIdx.x == 0) arguments.residual[head] = top + logf(mass);
}
