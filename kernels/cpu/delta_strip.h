// The gated delta rule's recurrence on a strip of one head's state.
//
// The state's columns never meet, so a few of them are taken through many tokens while they stay in
// L1. That costs four operations an element, about what the chunked form's products cost, and a
// token's result has the same bits wherever its sequence is cut into calls.
#pragma once

#include <cmath>

#include "delta_rule.h"

namespace portakern {

constexpr int kStripVectors = kRegisters == 32 && kLanes == 4 ? 4 : 2;
constexpr int64_t kStripColumns = kStripVectors * kLanes;

// One row of a strip.
struct StripRow {
  F32 part[kStripVectors];

  // Those of `count` columns that fit, then zeros.
  static StripRow From(Floats floats, int64_t offset, int64_t count) {
    StripRow row{};
    floats.Visit([&](const auto* from) {
      PK_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const int64_t left = count - v * kLanes;
        if (left > 0) row.part[v] = LoadFirst(from + offset + v * kLanes, left);
      }
    });
    return row;
  }

  void To(Floats floats, int64_t offset, int64_t count) const {
    floats.Visit([&](auto* to) {
      PK_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const int64_t left = count - v * kLanes;
        if (left > 0) StoreFirst(to + offset + v * kLanes, part[v], left);
      }
    });
  }

  PK_INLINE StripRow operator*(float factor) const {
    StripRow row;
    PK_UNROLL for (int v = 0; v < kStripVectors; ++v) row.part[v] = part[v] * factor;
    return row;
  }

  PK_INLINE StripRow Plus(float factor, const StripRow& other) const {
    StripRow row;
    PK_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      row.part[v] = part[v] + factor * other.part[v];
    }
    return row;
  }

  // `sum`, and the product with `other`, whose lanes are still to be added up.
  PK_INLINE F32 Dot(const StripRow& other, F32 sum = F32{}) const {
    PK_UNROLL for (int v = 0; v < kStripVectors; ++v) sum += part[v] * other.part[v];
    return sum;
  }
};

// Where one head of one sequence lies in the arrays.
struct DeltaHead {
  const DeltaRule& rule;
  int64_t sequence, head;

  int64_t Gate(int64_t token) const { return (sequence * rule.tokens + token) * rule.heads + head; }
  int64_t Value(int64_t token, int64_t column) const {
    return Gate(token) * rule.value_size + column;
  }
  int64_t Key(int64_t token) const {
    const int64_t key_head = head / (rule.heads / rule.key_heads);
    return ((sequence * rule.tokens + token) * rule.key_heads + key_head) * rule.key_size;
  }
  int64_t State(int64_t row, int64_t column) const {
    return ((sequence * rule.heads + head) * rule.key_size + row) * rule.value_size + column;
  }

  // Null stands for zeros.
  void ReadStrip(const float* state, int64_t column, StripRow* strip) const {
    const Floats floats{const_cast<float*>(state)};
    const int64_t count = state ? rule.value_size - column : 0;
    for (int64_t i = 0; i < rule.key_size; ++i) {
      strip[i] = StripRow::From(floats, State(i, column), count);
    }
  }

  void WriteStrip(const StripRow* strip, int64_t column, float* state) const {
    for (int64_t i = 0; i < rule.key_size; ++i) {
      strip[i].To({state}, State(i, column), rule.value_size - column);
    }
  }
};

// A token's query, key and gates in float32.
struct DeltaToken {
  const float *query, *key;
  float decay, beta;

  // Its query and key are copied to the two padded rows at `room`.
  static DeltaToken Read(const DeltaHead& at, int64_t token, float* room) {
    const DeltaArrays& arrays = at.rule.arrays;
    float* key = room + RoundUp(at.rule.key_size, kLanes);
    arrays.query.Read(at.Key(token), at.rule.key_size, room);
    arrays.key.Read(at.Key(token), at.rule.key_size, key);
    return {room, key, std::exp(arrays.log_decay[at.Gate(token)]), arrays.beta[at.Gate(token)]};
  }
};

// What the state holds under `key`.
PK_INLINE StripRow Recall(const StripRow* state, int64_t rows, const float* key) {
  StripRow sum{};
  for (int64_t i = 0; i < rows; ++i) sum = sum.Plus(key[i], state[i]);
  return sum;
}

// Takes a strip through a run of tokens, whose values start at `column`. The state before token t
// is at strip + t * history, so a `history` of 0 works in place. It calls visit(t, error, out) for
// each, where `error` is what the decayed state lacked of the value, and `out` is not yet scaled.
template <class Visit>
PK_INLINE void Advance(const DeltaHead& at, Range run, const DeltaToken* tokens, int64_t column,
                       StripRow* strip, int64_t history, Visit visit) {
  const int64_t rows = at.rule.key_size, count = at.rule.value_size - column;
  StripRow recalled = Recall(strip, rows, tokens[0].key);
  for (int64_t t = 0; t < run.size(); ++t, strip += history) {
    const DeltaToken token = tokens[t];
    const float* next_key = tokens[std::min(t + 1, run.size() - 1)].key;
    const StripRow value =
        StripRow::From(at.rule.arrays.value, at.Value(run.begin + t, column), count);
    const StripRow error = value.Plus(-token.decay, recalled), update = error * token.beta;
    StripRow out{}, next{};
    // The next token's recall shares this pass over the state.
    for (int64_t i = 0; i < rows; ++i) {
      const StripRow row = (strip[i] * token.decay).Plus(token.key[i], update);
      strip[history + i] = row;
      out = out.Plus(token.query[i], row);
      next = next.Plus(next_key[i], row);
    }
    recalled = next;
    visit(t, error, out);
  }
}

}  // namespace portakern
