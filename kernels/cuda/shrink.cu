// Scales each float32 row to reach 2^15, so that float16 holds it. A block takes one row.
#include <values.cuh>

struct Arguments {
  const float* rows;
  u16* result;
  float* scales;  // the factor that restores each row
};

extern "C" __global__ __launch_bounds__(kWarps* kLanes, 1) void shrink(
    const __grid_constant__ Arguments arguments) {
  constexpr int kThreads = kWarps * kLanes;
  __shared__ float peaks[kWarps];
  const i64 start = i64{blockIdx.x} * kColumns;
  const int thread = static_cast<int>(threadIdx.x);
  float peak = 0;
  for (int i = thread; i < kColumns; i += kThreads) {
    const float value = arguments.rows[start + i];
    peak = fmaxf(peak, fmaxf(value, -value));
  }
  for (int lanes = 1; lanes < kLanes; lanes *= 2) peak = fmaxf(peak, shuffle_xor(peak, lanes));
  if (lane_number() == 0) peaks[warp_number()] = peak;
  __syncthreads();

  for (const float other : peaks) peak = fmaxf(peak, other);
  const float scale = fmaxf(peak * 0x1p-15F, 0x1p-126F);
  for (int i = thread; i < kColumns; i += kThreads) {
    arguments.result[start + i] = narrow(arguments.rows[start + i] / scale);
  }
  if (thread == 0) arguments.scales[blockIdx.x] = scale;
}
