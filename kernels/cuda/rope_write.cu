// Rotates new queries and keys, after an optional RMS norm of each head, and writes the keys and
// values into their caches in place. A block is one warp, and takes one head of one token.
#include <values.cuh>

// How far a pair turns with each position, in units of 2^-32 of a turn. The product with `whole`
// wraps at whole turns, so the angle is accurate at any position.
struct Frequency {
  u32 whole;
  float fraction;
};

struct Arguments {
  const u16* query;
  const u16* key;
  const u16* value;
  const int* positions;
  const int* places;  // where each token goes, among those of all the pages
  const Frequency* frequencies;
  const void* query_scale;  // null for no norm
  const void* key_scale;
  u16* rotated_query;
  u16* keys;
  u16* values;
};

INLINE void rotate(u16* out, const u16* head, const void* scale, const Frequency* frequencies,
                   int position) {
  const int lane = lane_number();
  float factor = 1;
  if (scale) {
    float sum = 0;
    for (int i = lane; i < kHeadSize; i += kLanes) {
      sum += widen<kActivations>(head[i]) * widen<kActivations>(head[i]);
    }
    factor = rsqrtf(warp_sum(sum) / kHeadSize + kEpsilon);
  }
  const auto element = [=](int i) {
    return widen<kActivations>(head[i]) * factor * (scale ? load_float<kNormScales>(scale, i) : 1);
  };
  for (int i = lane; i < kPairs; i += kLanes) {
    const int wrapped = static_cast<int>(static_cast<u32>(position) * frequencies[i].whole);
    const float rest = static_cast<float>(position) * frequencies[i].fraction;
    float sine, cosine;
    sincospif((static_cast<float>(wrapped) + rest) * 0x1p-31F, &sine, &cosine);
    const int left = kIsInterleaved ? 2 * i : i, right = left + (kIsInterleaved ? 1 : kPairs);
    const float first = kMagnitude * element(left), second = kMagnitude * element(right);
    out[left] = narrow(first * cosine - second * sine);
    out[right] = narrow(second * cosine + first * sine);
  }
  for (int i = 2 * kPairs + lane; i < kHeadSize; i += kLanes) out[i] = narrow(element(i));
}

extern "C" __global__ void rope_write(const __grid_constant__ Arguments arguments) {
  const i64 token = blockIdx.x, head = blockIdx.y;
  const int position = arguments.positions[token];
  if (head < kHeads) {
    const i64 place = (token * kHeads + head) * kHeadSize;
    rotate(&arguments.rotated_query[place], &arguments.query[place], arguments.query_scale,
           arguments.frequencies, position);
    return;
  }
  const i64 cached = arguments.places[token];
  if (cached < 0 || cached >= kCapacity) return;
  const i64 from = (token * kKeyHeads + head - kHeads) * kHeadSize;
  const i64 to = (cached * kKeyHeads + head - kHeads) * kHeadSize;
  rotate(&arguments.keys[to], &arguments.key[from], arguments.key_scale, arguments.frequencies,
         position);
  for (int i = lane_number(); i < kHeadSize; i += kLanes) {
    arguments.values[to + i] = arguments.value[from + i];
  }
}
