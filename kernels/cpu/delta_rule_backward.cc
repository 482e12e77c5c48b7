// With P the decayed state before a token, its step is
//
//   error = value - P^T key,   S = P + key (beta error)^T,   out = scale S^T query.
//
// So with D the gradient of S, the query's share included,
//
//   d_update = D^T key,   d_value = beta d_update,   d_beta = d_update . error,
//   d_key = D (beta error) - P d_value,   d_query = scale S d_out,
//   d_P = D - key d_value^T,   d_log_decay = d_P . P.
//
// A first sweep keeps the state before each run of tokens. The runs are then taken from the last:
// each is computed again with all of its states kept, and walked back.

#include "delta_strip.h"

namespace portakern {
namespace {

// All the heads that share one key head, in one sequence. They add to the same keys' gradients.
class Group {
 public:
  Group(const DeltaRule& rule, int64_t sequence, Floats d_out, const DeltaArrays& gradients)
      : rule_(rule),
        d_out_(d_out),
        gradients_(gradients),
        length_(rule.Length(sequence)),
        rows_(rule.key_size),
        stride_(RoundUp(rows_, kLanes)),
        // Memory grows as the root of the length, and a run's states fit in L2 for usual lengths.
        run_tokens_(std::max<int64_t>(16, static_cast<int64_t>(std::sqrt(double(length_)) / 2))),
        runs_(CeilDiv(length_, run_tokens_)) {
    tokens_.Reserve(length_);
    rooms_.Reserve(length_ * 2 * stride_);
    sums_.ReserveZeros(rule.tokens * 2 * stride_);
    checkpoints_.Reserve((runs_ + 1) * rows_);
    history_.Reserve((run_tokens_ + 1) * rows_);
    errors_.Reserve(run_tokens_);
    d_state_.Reserve(rows_);
  }

  void AddHead(const DeltaHead& at, const float* d_last_state) {
    for (int64_t t = 0; t < rule_.tokens; ++t) {
      gradients_.log_decay[at.Gate(t)] = gradients_.beta[at.Gate(t)] = 0;
      if (t < length_) tokens_.data()[t] = DeltaToken::Read(at, t, rooms_.data() + t * 2 * stride_);
    }
    for (int64_t column = 0; column < rule_.value_size; column += kStripColumns) {
      at.ReadStrip(d_last_state, column, d_state_.data());
      AddStrip(at, column);
      at.WriteStrip(d_state_.data(), column, gradients_.state);
      for (int64_t t = length_; t < rule_.tokens; ++t) {
        StripRow{}.To(gradients_.value, at.Value(t, column), rule_.value_size - column);
      }
    }
  }

  void WriteQueriesAndKeys(const DeltaHead& at) const {
    for (int64_t t = 0; t < rule_.tokens; ++t) {
      const float* sums = sums_.data() + t * 2 * stride_;
      gradients_.query.Write(at.Key(t), rows_, sums);
      gradients_.key.Write(at.Key(t), rows_, sums + stride_);
    }
  }

 private:
  void AddStrip(const DeltaHead& at, int64_t column) {
    StripRow *checkpoints = checkpoints_.data(), *history = history_.data();
    at.ReadStrip(rule_.arrays.state, column, checkpoints);
    for (int64_t r = 0; r + 1 < runs_; ++r) {
      const Range run = Range{0, length_}.Piece(r, run_tokens_);
      StripRow* next = checkpoints + (r + 1) * rows_;
      std::copy_n(next - rows_, rows_, next);
      Advance(at, run, tokens_.data() + run.begin, column, next, 0, [](auto...) {});
    }
    for (int64_t r = runs_ - 1; r >= 0; --r) {
      const Range run = Range{0, length_}.Piece(r, run_tokens_);
      std::copy_n(checkpoints + r * rows_, rows_, history);
      Advance(at, run, tokens_.data() + run.begin, column, history, rows_,
              [&](int64_t t, const StripRow& error, auto) { errors_.data()[t] = error; });
      for (int64_t t = run.size() - 1; t >= 0; --t) {
        StepBack(at, run.begin + t, column, history + t * rows_, errors_.data()[t]);
      }
    }
  }

  void StepBack(const DeltaHead& at, int64_t t, int64_t column, const StripRow* before,
                const StripRow error) {
    const DeltaToken token = tokens_.data()[t];
    const int64_t rows = rows_, count = rule_.value_size - column;
    const StripRow d_out = StripRow::From(d_out_, at.Value(t, column), count) * rule_.scale;
    StripRow *d_state = d_state_.data(), d_update{};
    for (int64_t i = 0; i < rows; ++i) {
      const StripRow row = d_state[i].Plus(token.query[i], d_out);
      d_state[i] = row;
      d_update = d_update.Plus(token.key[i], row);
    }
    const StripRow update = error * token.beta, d_value = d_update * token.beta;
    d_value.To(gradients_.value, at.Value(t, column), count);
    gradients_.beta[at.Gate(t)] += SumLanes(d_update.Dot(error));

    const StripRow erased = d_value * -token.decay, read = d_out * token.decay;
    const float written = SumLanes(update.Dot(d_out));
    float *d_query = sums_.data() + t * 2 * stride_, *d_key = d_query + stride_;
    F32 d_decay{};
    for (int64_t first = 0; first < rows; first += kLanes) {
      F32 queries[kLanes], keys[kLanes], decays{};
      PK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        queries[lane] = keys[lane] = F32{};
        const int64_t i = first + lane;
        if (i >= rows) continue;
        const StripRow state = before[i], row = d_state[i];
        const StripRow earlier = (row * token.decay).Plus(token.key[i], erased);
        queries[lane] = state.Dot(read);
        keys[lane] = state.Dot(erased, row.Dot(update));
        decays += state.Dot(earlier);
        d_state[i] = earlier;
      }
      d_decay += decays;
      const F32 from_update = Load(token.key + first) * written;
      Store(d_query + first, Load(d_query + first) + SumEach(queries) + from_update);
      Store(d_key + first, Load(d_key + first) + SumEach(keys));
    }
    gradients_.log_decay[at.Gate(t)] += SumLanes(d_decay);
  }

  const DeltaRule& rule_;
  Floats d_out_;
  const DeltaArrays& gradients_;
  int64_t length_, rows_, stride_, run_tokens_, runs_;
  Scratch<DeltaToken> tokens_;
  Scratch<float> rooms_, sums_;  // [tokens, 2, stride]: queries and keys, and their gradients
  Scratch<StripRow> checkpoints_, history_, errors_, d_state_;
};

}  // namespace

void DeltaRuleBackward(const Workers& workers, const DeltaRule& rule, Floats d_out,
                       const float* d_last_state, const DeltaArrays& gradients) {
  const int64_t tasks = rule.batch * rule.key_heads;
  const double states = double(rule.batch * rule.heads) * double(rule.tokens + 1);
  const double cycles = 12 * states * double(rule.key_size) * double(rule.value_size) / kLanes;
  workers.Run(workers.ThreadsFor(cycles), tasks, [&](int64_t task) {
    const int64_t sequence = task / rule.key_heads, size = rule.heads / rule.key_heads;
    const int64_t first = task % rule.key_heads * size;
    Group group(rule, sequence, d_out, gradients);
    for (int64_t head = first; head < first + size; ++head) {
      group.AddHead({rule, sequence, head}, d_last_state);
    }
    group.WriteQueriesAndKeys({rule, sequence, first});
  });
}

}  // namespace portakern
