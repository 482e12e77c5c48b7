#include "delta_strip.h"

namespace portakern {
namespace {

// Their queries and keys are converted once, and serve every strip.
constexpr int64_t kRunTokens = 32;

// One head's rows lie too far apart for the processor to foresee them.
void PrefetchRow(Floats floats, int64_t offset, int64_t count) {
  for (int64_t byte = 0; byte < count * floats.ElementBytes(); byte += kCacheLine) {
    Prefetch(floats.data, offset * floats.ElementBytes() + byte);
  }
}

void RunHead(const DeltaHead& at, Floats out, float* last_state) {
  const DeltaRule& rule = at.rule;
  const int64_t rows = rule.key_size, columns = rule.value_size, length = rule.Length(at.sequence);
  const int64_t strips = CeilDiv(columns, kStripColumns), room = 2 * RoundUp(rows, kLanes);
  thread_local Scratch<StripRow> state_scratch;
  thread_local Scratch<float> token_scratch;
  StripRow* state = state_scratch.Reserve(strips * rows);
  float* rooms = token_scratch.Reserve(kRunTokens * room);

  for (int64_t s = 0; s < strips; ++s) {
    at.ReadStrip(rule.arrays.state, s * kStripColumns, state + s * rows);
  }
  ForEachPiece({0, length}, kRunTokens, [&](Range run) {
    DeltaToken tokens[kRunTokens] = {};
    for (int64_t t = 0; t < run.size(); ++t) {
      tokens[t] = DeltaToken::Read(at, run.begin + t, rooms + t * room);
    }
    for (int64_t s = 0; s < strips; ++s) {
      const int64_t column = s * kStripColumns;
      const auto write = [&](int64_t t, const StripRow& /*error*/, const StripRow& result) {
        (result * rule.scale).To(out, at.Value(run.begin + t, column), columns - column);
        const int64_t ahead = run.end + t;
        if (ahead >= length) return;
        PrefetchRow(rule.arrays.value, at.Value(ahead, column), kStripColumns);
        if (s == 0) PrefetchRow(rule.arrays.query, at.Key(ahead), rows);
        if (s == strips - 1) PrefetchRow(rule.arrays.key, at.Key(ahead), rows);
      };
      Advance(at, run, tokens, column, state + s * rows, 0, write);
    }
  });
  for (int64_t s = 0; s < strips; ++s) {
    const int64_t column = s * kStripColumns;
    at.WriteStrip(state + s * rows, column, last_state);
    for (int64_t t = length; t < rule.tokens; ++t) {
      StripRow{}.To(out, at.Value(t, column), columns - column);
    }
  }
}

}  // namespace

void RunDeltaRule(const Workers& workers, const DeltaRule& rule, Floats out, float* last_state) {
  const int64_t tasks = rule.batch * rule.heads;
  const double vectors = double(tasks) * double(rule.key_size) * double(rule.value_size) / kLanes;
  workers.Run(workers.ThreadsFor(vectors * (3 * double(rule.tokens) + 8)), tasks,
              [&](int64_t i) { RunHead({rule, i / rule.heads, i % rule.heads}, out, last_state); });
}

}  // namespace portakern
