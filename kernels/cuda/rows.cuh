// Which rows a block of the product takes, and their norm.
#pragma once

#include <values.cuh>

constexpr int kHeight = 8 * kRowTiles;
constexpr int kLiveRows = kRows < kHeight ? kRows : kHeight;

struct Rows {
  int expert;
  int first;
  int count;
};

// The sum of the earlier lanes' values.
INLINE int sum_before(int value) {
  int before = 0;
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) {
    const int other = shuffle_xor(value, lanes);
    before += lane_number() & lanes ? other : 0;
    value += other;
  }
  return before;
}

// Each group of rows is cut into tiles, and this finds the one numbered `tile`. The rows past the
// last group form one more, of the expert kExperts.
INLINE Rows find_tile(const int* sizes, int tile) {
  constexpr int kEach = ceil_div(kExperts, kLanes);
  const int first_expert = lane_number() * kEach;
  const auto size_of = [=](int expert) {
    return expert < kExperts ? clamp(sizes[expert], 0, kRows) : 0;
  };
  int rows = 0, tiles = 0;
  for (int expert = first_expert; expert < first_expert + kEach; ++expert) {
    rows += size_of(expert), tiles += ceil_div(size_of(expert), kHeight);
  }
  int start = sum_before(rows), wanted = tile - sum_before(tiles);
  Rows found = {0, 0, 0};
  for (int expert = first_expert; expert < first_expert + kEach; ++expert) {
    const int size = size_of(expert), skipped = wanted * kHeight;
    if (0 <= skipped && skipped < size) found = {expert, start + skipped, size - skipped};
    start += size, wanted -= ceil_div(size, kHeight);
  }
  if (lane_number() == kLanes - 1 && wanted >= 0) {
    found = {kExperts, start + wanted * kHeight, kHeight};
  }
  const int first = warp_sum(found.first);
  return {warp_sum(found.expert), first, min(min(warp_sum(found.count), kHeight), kRows - first)};
}

// The extra 64 bytes put neighbouring rows in different banks of shared memory.
constexpr int kNormedStride = kDepth + 32;

// The block's own copy of all the rows, after an RMS norm.
INLINE const u16* normalise(const u16* x, const void* scale) {
  constexpr int kFours = kDepth / 4, kThreads = kWarps * kLanes;
  __shared__ uint4 normed[kIsNormed ? kRows * kNormedStride / 8 : 1];
  __shared__ float squares[kLiveRows][kWarps];
  const int thread = static_cast<int>(threadIdx.x);
  for (i64 row = 0; row < kRows; ++row) {
    float sum = 0, values[4];
    for (int i = thread; i < kFours; i += kThreads) {
      load_four<kActivations>(values, x, 4 * (row * kFours + i));
      for (const float value : values) sum += value * value;
    }
    sum = warp_sum(sum);
    if (lane_number() == 0) squares[row][warp_number()] = sum;
  }
  __syncthreads();
  for (i64 row = 0; row < kRows; ++row) {
    float sum = 0, values[4], scales[4];
    for (const float part : squares[row]) sum += part;
    const float factor = rsqrtf(sum / kDepth + kEpsilon);
    for (int i = thread; i < kFours; i += kThreads) {
      load_four<kActivations>(values, x, 4 * (row * kFours + i));
      load_four<kNormScales>(scales, scale, i64{4} * i);
      for (int j = 0; j < 4; ++j) values[j] = values[j] * factor * scales[j];
      reinterpret_cast<uint2*>(normed)[row * (kNormedStride / 4) + i] = {
          make_pair(values[0], values[1]), make_pair(values[2], values[3])};
    }
  }
  __syncthreads();
  return reinterpret_cast<const u16*>(normed);
}
