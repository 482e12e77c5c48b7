// A few rows times one or more quantized weights.
//
// A block owns 32 columns, and its warps share the depth, so no sum crosses blocks and there is no
// second pass. With an activation, the odd warps take the second weight, and the two products give
// one result. Without one, each weight has its own blocks and its own result.
#include <rows.cuh>
#include <weight.cuh>

constexpr bool kIsGated = kActivation != Activation::kNone;
constexpr int kSides = kIsGated ? 2 : 1;
constexpr int kPartCount = sizeof(kParts) / sizeof(Part);
constexpr int kKindCount = sizeof(kKinds) / sizeof(Kind);
// On a multiprocessor. Left to choose, the compiler spills registers to fit in a few more.
constexpr int kResidentWarps = kRowTiles == 1 ? 16 : 8;

// Any but x, the weights and the results may be null.
struct Arguments {
  const u16* x;
  const void* norm_scale;
  const int* group_sizes;
  const float* row_scales;  // these multiply the result's rows
  const u16* residual;
  Weight weights[kPartCount];
  const u16* biases[kPartCount / kSides];
  void* results[kPartCount / kSides];
};

INLINE float activate(float x) {
  if constexpr (kActivation == Activation::kRelu) return x < 0 ? 0 : x;
  if constexpr (kActivation == Activation::kGeluExact) return x * erfcf(-0.70710678F * x) / 2;
  const float gate =
      kActivation == Activation::kGelu ? 1.59576912F * (x + 0.044715F * x * x * x) : x;
  return x / (1 + expf(-gate));
}

// Weights of one kind share their code.
template <int kIndex = 0, class... Rest>
INLINE Sums multiply_kind(int kind, const Rest&... rest) {
  if constexpr (kIndex + 1 < kKindCount) {
    if (kind != kIndex) return multiply_kind<kIndex + 1>(kind, rest...);
  }
  return multiply<kKinds[kIndex]>(rest...);
}

extern "C" __global__ __launch_bounds__(kWarps* kLanes, kResidentWarps / kWarps) void product(
    const __grid_constant__ Arguments arguments) {
  const int warp = warp_number(), lane = lane_number(), tile = static_cast<int>(blockIdx.y);
  Rows rows = {0, tile * kHeight, min(kRows - tile * kHeight, kHeight)};
  if constexpr (kExperts > 0) rows = find_tile(arguments.group_sizes, tile);
  if (rows.count <= 0) return;
  const bool has_weight = kExperts == 0 || rows.expert < kExperts;

  int index = 0, first_column = static_cast<int>(blockIdx.x) * kLanes;
  Part part = kParts[0];
#pragma unroll
  for (int next = 1; next < kPartCount; ++next) {
    if (kIsGated ? warp % 2 == 0 : first_column < part.columns) break;
    if (!kIsGated) first_column -= ceil_div(part.columns, kLanes) * kLanes;
    index = next, part = kParts[next];
  }

  const u16* x = &arguments.x[i64{rows.first} * kDepth];
  if constexpr (kIsNormed) x = normalise(x, arguments.norm_scale);
  Sums sums;
  if (has_weight) {
    const int column = min(first_column + lane / 4 * 4, part.stored_columns - 4);
    sums = multiply_kind(part.kind, arguments.weights[index],
                         i64{rows.expert} * part.stored_columns + column, x, rows.count,
                         kIsNormed ? kNormedStride : kDepth, warp / kSides, kWarps / kSides);
  }

  __shared__ float shares[kWarps][kLiveRows][kLanes + 1];
#pragma unroll
  for (int j = 0; j < kHeight; ++j) {
    const int r = j / 8, c = j % 8 / 2, row = 8 * r + 2 * (lane % 4) + j % 2;
    if (row < kLiveRows) shares[warp][row][lane / 4 * 4 + c] = sums.at(r, c, j % 2);
  }
  __syncthreads();

  const int column = first_column + lane;
  if (column >= part.columns) return;
  const u16* bias = arguments.biases[index / kSides];
  void* result = arguments.results[index / kSides];
#pragma unroll 1
  for (int row = warp; row < rows.count; row += kWarps) {
    float sides[kSides] = {};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sides[w % kSides] += shares[w][row][lane];
    float value = kIsGated ? activate(sides[0]) * sides[kSides - 1] : sides[0];
    const i64 place = i64{rows.first + row} * part.columns + column;
    if (arguments.row_scales && has_weight) value *= arguments.row_scales[rows.first + row];
    if (bias) value += widen<kActivations>(bias[column]);
    if (arguments.residual) value += widen<kActivations>(arguments.residual[place]);
    if constexpr (kIsResultWide) {
      static_cast<float*>(result)[place] = value;
    } else {
      static_cast<u16*>(result)[place] = narrow(value);
    }
  }
}
