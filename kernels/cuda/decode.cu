// Attention of a few queries over a cache.
//
// Keys and values go from global memory straight into mma's registers. The rows of a tile are the
// queries and query heads that share a key head, so the cache is read once. Each of kSplits blocks
// takes a share of the keys that the queries can see, so spare capacity costs nothing and an
// unfilled place is never read. merge.cu joins the shares.
#include <cache.cuh>

constexpr int kGroup = kHeads / kKeyHeads;
constexpr int kAllRows = kQueries * kGroup;
constexpr int kHalves = kTileRows / 8;
constexpr int kKeyEights = ceil_div(kKeySize, 32);      // that a lane holds of a key
constexpr int kValueEights = ceil_div(kValueSize, 64);  // and of a value
constexpr float kLog2e = 1.44269504F;
constexpr float kLeastLogit = -1e30F;  // finite, so that a difference of two is never NaN

// Those from key_scales to sinks may be null.
struct Arguments {
  const u16* query;
  const void* keys;
  const void* values;
  const float* key_scales;
  const float* value_scales;
  const int* page_table;
  const int* query_offsets;
  const int* query_lengths;
  const int* key_lengths;
  const float* sinks;
  void* result;     // [splits, batch, queries, heads, value size]; float32 if there are splits
  float* residual;  // [splits, batch, queries, heads]
};

// The keys from `begin` up to `end`.
struct Span {
  int begin;
  int end;
};

// A lane's part of a running softmax, for rows g and g + 8 of the tile. Logits are in base 2.
struct Softmax {
  float totals[4 * kHalves * kValueEights][4] = {};
  float largest[2] = {kLeastLogit, kLeastLogit};
  float mass[2] = {};

  // The sum for the value's element 64 * (i / 8) + 8 * (2t + j) + i % 8. A tile of 8 rows keeps
  // those of odd `i` in the lower rows of an mma, which saves half of the registers.
  INLINE float& total(int half, int i, int j) {
    return kHalves == 2 ? totals[i][2 * half + j] : totals[i / 2][2 * (i % 2) + j];
  }

  // Turns four of a row's logits into weights.
  INLINE void add(int half, float (&logits)[4]) {
    float top = largest[half];
    for (const float logit : logits) top = fmaxf(top, logit);
    top = fmaxf(top, shuffle_xor(top, 1));
    top = fmaxf(top, shuffle_xor(top, 2));
    const float fade = fast_exp2(largest[half] - top);
    largest[half] = top;
    mass[half] *= fade;
    for (float& logit : logits) {
      logit = fast_exp2(logit - top);
      mass[half] += logit;
    }
#pragma unroll
    for (int i = 0; i < 16 * kValueEights; ++i) total(half, i / 2, i % 2) *= fade;
  }
};

struct Queries {
  Eight<kActivations, kKeySize> elements[2][kKeyEights];
  Span seen[kHalves];
};

// Takes in the 16 keys from `base`, which is at `token` in the cache. Only `keys` are read.
INLINE void attend(Softmax& softmax, const Arguments& arguments, const Queries& queries,
                   int key_head, Span keys, int base, i64 token) {
  const int g = lane_number() / 4, t = lane_number() % 4;
  const auto head_at = [=](int j) {
    return (token + clamp(j, keys.begin - base, keys.end - 1 - base)) * kKeyHeads + key_head;
  };
  const auto own_key = [=](int j) { return 2 * t + j % 2 + 8 * (j / 2); };
  Eight<kCache, kKeySize> k[2][kKeyEights];
  Eight<kCache, kValueSize> v[4][kValueEights];
  float key_scales[4], value_scales[4];
#pragma unroll
  for (int i = 0; i < 2 * kKeyEights; ++i) {
    k[i % 2][i / 2].load(arguments.keys, head_at(g + 8 * (i % 2)), 32 * (i / 2) + 8 * t);
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const i64 head = head_at(own_key(j));
#pragma unroll
    for (int i = 0; i < kValueEights; ++i) v[j][i].load(arguments.values, head, 64 * i + 8 * g);
    key_scales[j] = kIsCacheScaled ? arguments.key_scales[head] : 1;
    value_scales[j] = kIsCacheScaled ? arguments.value_scales[head] : 1;
  }

  float products[2][4] = {};
#pragma unroll
  for (int i = 0; i < 4 * kKeyEights; ++i) {
    const int eight = i / 4, p = i & 2, side = i % 2;
    const auto &upper = queries.elements[0][eight], &lower = queries.elements[1][eight];
    mma(products[side], upper.pair(p), lower.pair(p), upper.pair(p + 1), lower.pair(p + 1),
        k[side][eight].pair(p), k[side][eight].pair(p + 1));
  }

  u32 weights[2][2] = {};
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    float row[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float logit = products[j / 2][2 * half + j % 2] * (kScale * key_scales[j]);
      if constexpr (kSoftCap > 0) logit = kSoftCap * tanhf(logit * kInverseSoftCap);
      const int key = base + own_key(j);
      const bool is_seen = queries.seen[half].begin <= key && key < queries.seen[half].end;
      row[j] = is_seen ? logit * kLog2e : 2 * kLeastLogit;
    }
    softmax.add(half, row);
    weights[half][0] = make_pair(row[0] * value_scales[0], row[1] * value_scales[1]);
    weights[half][1] = make_pair(row[2] * value_scales[2], row[3] * value_scales[3]);
  }

#pragma unroll
  for (int i = 0; i < 8 * kValueEights; ++i) {
    const auto across = [&](int j) {
      const u32 selector = i % 2 ? 0x7632 : 0x5410;
      return permute_bytes(v[j][i / 8].pair(i % 8 / 2), v[j + 1][i / 8].pair(i % 8 / 2), selector);
    };
    const int swap = kHalves == 1 ? i % 2 : 0;
    const auto &upper = weights[swap], &lower = weights[1 - swap];
    mma(softmax.totals[i * kHalves / 2], upper[0], lower[0], upper[1], lower[1], across(0),
        across(2));
  }
}

// The query head of a row of the tile, counted through the whole query.
INLINE i64 head_of(int row) {
  const int sequence = static_cast<int>(blockIdx.x) / kKeyHeads;
  const int key_head = static_cast<int>(blockIdx.x) % kKeyHeads;
  return (i64{sequence} * kQueries + row / kGroup) * kHeads + (key_head * kGroup + row % kGroup);
}

// Joins the warps' softmaxes, and stores the rows of the tile that begins at `first_row`.
INLINE void finish(Softmax& softmax, const Arguments& arguments, int first_row) {
  const int warp = warp_number(), g = lane_number() / 4, t = lane_number() % 4;
  __shared__ float totals[kWarps][kTileRows][64 * kValueEights + 1];
  __shared__ float largest[kWarps][kTileRows];
  __shared__ float masses[kWarps][kTileRows];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const int row = 8 * half + g;
    float mass = softmax.mass[half] + shuffle_xor(softmax.mass[half], 1);
    mass += shuffle_xor(mass, 2);
    if (t == 0) largest[warp][row] = softmax.largest[half], masses[warp][row] = mass;
#pragma unroll
    for (int i = 0; i < 16 * kValueEights; ++i) {
      const int element = 64 * (i / 16) + 8 * (2 * t + i % 2) + i % 16 / 2;
      totals[warp][row][element] = softmax.total(half, i / 2, i % 2);
    }
  }
  __syncthreads();

  const int count = min(kTileRows, kAllRows - first_row) * kValueSize;
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kWarps * kLanes) {
    const int row = i / kValueSize, element = i % kValueSize;
    const i64 head = head_of(first_row + row);
    const bool has_sink = arguments.sinks != nullptr && blockIdx.y == 0;
    const float sink = has_sink ? arguments.sinks[head % kHeads] * kLog2e : 2 * kLeastLogit;
    float top = sink;
    for (int w = 0; w < kWarps; ++w) top = fmaxf(top, largest[w][row]);
    float mass = fast_exp2(sink - top), value = 0;
    for (int w = 0; w < kWarps; ++w) {
      const float weight = fast_exp2(largest[w][row] - top);
      mass += weight * masses[w][row];
      value += masses[w][row] == 0 ? 0 : weight * totals[w][row][element];
    }
    value = mass == 0 ? 0 : value / mass;
    const i64 place = i64{blockIdx.y} * kBatch * kQueries * kHeads + head;
    if constexpr (kSplits == 1) {
      static_cast<u16*>(arguments.result)[place * kValueSize + element] = narrow(value);
    } else {
      static_cast<float*>(arguments.result)[place * kValueSize + element] = value;
    }
    if (element == 0) arguments.residual[place] = (top + log2f(mass)) / kLog2e;
  }
}

extern "C" __global__ __launch_bounds__(kWarps* kLanes, 2) void decode(
    const __grid_constant__ Arguments arguments) {
  const int sequence = static_cast<int>(blockIdx.x) / kKeyHeads;
  const int first_row = static_cast<int>(blockIdx.z) * kTileRows;
  const auto given = [=](const int* array, int usual) { return array ? array[sequence] : usual; };
  constexpr int kCapacity = kPagesEach * kPageSize;
  const i64 offset = given(arguments.query_offsets, 0);
  const int query_count = clamp(given(arguments.query_lengths, kQueries), 0, kQueries);
  const i64 key_count = clamp(given(arguments.key_lengths, kCapacity), 0, kCapacity);
  const auto seen_by = [=](int first, int last) -> Span {
    const auto key = [=](i64 place) { return static_cast<int>(min(max(place, 0LL), key_count)); };
    if (first >= query_count) return {0, 0};
    return {key(offset + first - kBehind), key(offset + last + kAhead + 1)};
  };

  Queries queries;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const int row = min(first_row + 8 * half + lane_number() / 4, kAllRows - 1);
    queries.seen[half] = seen_by(row / kGroup, row / kGroup);
#pragma unroll
    for (int i = 0; i < kKeyEights; ++i) {
      queries.elements[half][i].load(arguments.query, head_of(row), 32 * i + lane_number() % 4 * 8);
    }
  }

  const Span keys = seen_by(0, query_count - 1);
  const int aligned = keys.begin / kStepKeys * kStepKeys;
  const int steps = keys.begin < keys.end ? ceil_div(keys.end - aligned, kStepKeys) : 0;
  const int share = ceil_div(steps, kSplits) * kStepKeys;
  const int begin = aligned + static_cast<int>(blockIdx.y) * share;
  const int end = min(begin + share, keys.end);

  Softmax softmax;
  int base = begin + kStepKeys * warp_number();
  i64 token = token_of(arguments.page_table, sequence, base);
#pragma unroll 1
  for (; base < end; base += kStepKeys * kWarps) {
    // The next step's page is looked up now, so that its loads need not wait for the table.
    const i64 next = token_of(arguments.page_table, sequence, base + kStepKeys * kWarps);
    attend(softmax, arguments, queries, static_cast<int>(blockIdx.x) % kKeyHeads, keys, base,
           token);
    token = next;
  }
  finish(softmax, arguments, first_row);
}
