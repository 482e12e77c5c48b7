// The two products of attention over a cache, for a few rows and one step of keys.
//
// Every sum is one chain of fused multiply-adds in a lane of its own: a logit's goes through the
// features in order, and a result's through the keys. So neither the shape of a tile nor the type
// that an operand is read from changes a bit of it.
#pragma once

#include "cache.h"
#include "gemm.h"

namespace portakern {

constexpr int64_t kStepKeys = 32;
constexpr int kKeyVectors = 2;
static_assert(kStepKeys % (kKeyVectors * kLanes) == 0);

// The cache lines that one head's share of a step fetches for the next step, in memory order. The
// loops below spread them evenly, since in bursts the memory would idle in between. There must be
// an entry for each line of the head's own keys or values.
struct Lookahead {
  const char* const* lines;
  int shift = 0;  // if a loop reads its operand 2^shift times wider than it is stored

  // For two loops that share `count` lines.
  Lookahead Half(int which, int64_t count) const { return {lines + which * count / 2, shift + 1}; }

  // For the loop's own kBytes from `offset`.
  template <int64_t kBytes>
  PK_INLINE void Fetch(int64_t offset) const {
    PK_UNROLL for (int64_t i = 0; i < kBytes; i += kCacheLine) {
      Prefetch(lines[static_cast<uint64_t>(offset + i) / kCacheLine >> shift], 0);
    }
  }
};

// With many rows the time goes in arithmetic, and nothing is fetched ahead.
struct NoLookahead {
  NoLookahead Half(int /*which*/, int64_t /*count*/) const { return *this; }

  template <int64_t kBytes>
  PK_INLINE void Fetch(int64_t /*offset*/) const {}
};

// As LoadFirst, for codes too.
template <class T>
PK_INLINE F32 LoadSome(const T* from, int64_t count) {
  if constexpr (sizeof(T) > 1) return LoadFirst(from, count);
  if (count >= kLanes) return Load(from);
  T padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return Load(padded);
}

// One head's vector for each key of a step.
template <class T>
struct Vectors {
  const T* data;
  const int64_t* indices;
  int64_t size;

  PK_INLINE const T* operator[](int64_t key) const { return data + indices[key] * size; }
};

// to[size][kStepKeys], as float32. Read as float, narrower keys move whole words of features.
template <class T, class Ahead>
void TransposeKeys(Vectors<T> keys, float* to, Ahead ahead) {
  for (int64_t first = 0; first < kStepKeys; first += kLanes) {
    const T* from[kLanes];
    PK_UNROLL for (int k = 0; k < kLanes; ++k) from[k] = keys[first + k];
    for (int64_t i = 0; i < keys.size; i += kLanes) {
      F32 rows[kLanes];
      if (i + kLanes <= keys.size) {
        ahead.template Fetch<sizeof rows>((first * keys.size + i * kLanes) *
                                          int64_t{sizeof(float)});
        PK_UNROLL for (int k = 0; k < kLanes; ++k) rows[k] = Load(from[k] + i);
      } else {
        PK_UNROLL for (int k = 0; k < kLanes; ++k) {
          rows[k] = LoadSome(from[k] + i, keys.size - i);
        }
      }
      Transpose(rows);
      PK_UNROLL for (int j = 0; j < kLanes; ++j) Store(to + (i + j) * kStepKeys + first, rows[j]);
    }
  }
}

// The `part`th of the features that each lane's word holds.
template <class T>
PK_INLINE F32 FeatureOf(U32 words, int part) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return BitCast<F32>(part == 0 ? words << 16 : words & 0xffff0000U);
  } else if constexpr (std::is_same_v<T, Int8>) {
    // Under an exponent that makes its last bit worth 1, a byte with its sign flipped is code +
    // 128.
    const int shift = part % 2 * 8;
    const uint32_t zero = (150U - shift) << 23 | 0x80U << shift;
    const U32 half = part < 2 ? words : words >> 16;
    return BitCast<F32>((half & 0xffU << shift) ^ zero) - BitCast<float>(zero);
  } else {
    return BitCast<F32>(words);
  }
}

// logits[kRows][kStepKeys], from transposed keys whose words hold features of type T.
template <int kRows, class T, class Ahead>
[[gnu::noinline]] void MultiplyKeys(Rows<const float> queries, const float* keys, int64_t words,
                                    Rows<float> logits, Ahead ahead) {
  constexpr int kParts = sizeof(uint32_t) / sizeof(T);
  constexpr int64_t kBytes = kKeyVectors * sizeof(F32);
  for (int64_t first = 0; first < kStepKeys; first += kKeyVectors * kLanes) {
    F32 sums[kRows][kKeyVectors] = {};
    for (int64_t word = 0; word < words; ++word) {
      ahead.template Fetch<kBytes>(first * words * int64_t{sizeof(float)} + word * kBytes);
      PK_UNROLL for (int part = 0; part < kParts; ++part) {
        F32 features[kKeyVectors];
        PK_UNROLL for (int v = 0; v < kKeyVectors; ++v) {
          features[v] = FeatureOf<T>(Read<U32>(keys + word * kStepKeys + first + v * kLanes), part);
        }
        PK_UNROLL for (int r = 0; r < kRows; ++r) {
          const F32 factor = Splat(queries[r][word * kParts + part]);
          PK_UNROLL for (int v = 0; v < kKeyVectors; ++v) {
            sums[r][v] = MultiplyAdd(factor, features[v], sums[r][v]);
          }
        }
      }
    }
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kKeyVectors; ++v) {
        Store(logits[r] + first + v * kLanes, sums[r][v]);
      }
    }
  }
}

// sums[kRows][kVectors * kLanes] += weights[kRows][keys] * values[keys][from `column`].
template <int kRows, int kVectors, class T, class Ahead>
[[gnu::noinline]] void AddValues(Rows<const float> weights, Vectors<T> values, Range keys,
                                 int64_t column, Rows<float> sums, Ahead ahead) {
  constexpr int64_t kBytes = kVectors * kLanes * sizeof(T);
  F32 held[kRows][kVectors];
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) held[r][v] = Load(sums[r] + column + v * kLanes);
  }
  for (int64_t k = keys.begin; k < keys.end; ++k) {
    ahead.template Fetch<kBytes>(column * kStepKeys * int64_t{sizeof(T)} + k * kBytes);
    const T* from = values[k] + column;
    asm("" : "+r"(from));  // or GCC keeps an offset for each vector, and spills them
    F32 features[kVectors];
    PK_UNROLL for (int v = 0; v < kVectors; ++v) features[v] = Load(from + v * kLanes);
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 weight = Splat(weights[r][k]);
      PK_UNROLL for (int v = 0; v < kVectors; ++v) {
        held[r][v] = MultiplyAdd(weight, features[v], held[r][v]);
      }
    }
  }
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) Store(sums[r] + column + v * kLanes, held[r][v]);
  }
}

}  // namespace portakern
