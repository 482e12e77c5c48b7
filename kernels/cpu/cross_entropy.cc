#include "cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "inputs.h"
#include "long_sums.h"
#include "simd_math.h"

namespace portakern {
namespace {

// Each chunk of tokens rereads the weight and its gradient, so it is as large as these allow.
constexpr int64_t kChunkLogits = int64_t{16} << 20;
constexpr int64_t kLeastChunkTokens = 24, kMostChunkTokens = 264;
// A logit this far below the peak has no weight. It stands for -inf, which 0 would turn into NaN.
constexpr float kFarBelow = -200;

// Takes a token's statistics, and then turns its logits into their gradient.
void SweepToken(const LogitSweep& sweep, int64_t token, float* logits) {
  const int64_t count = sweep.weight.columns, padded = RoundUp(count, kLanes);
  const float cap = sweep.soft_cap;
  constexpr int64_t kPiece = 64 * kLanes;
  double sum = 0, total = 0, moment = 0;
  std::fill(logits + count, logits + padded, 0.0F);
  ForEachPiece({0, count}, kPiece, [&](Range piece) {
    F32 part = {};
    for (int64_t i = piece.begin; i < piece.end; i += kLanes) {
      if (cap != 0) Store(logits + i, cap * Tanh(Load(logits + i) * (1 / cap)));
      part += Load(logits + i);
    }
    sum += SumLanes(part);
  });
  std::fill(logits + count, logits + padded, -kInfinity);
  float peak = -kInfinity;
  Range highest{0, 0};
  ForEachPiece({0, count}, kPiece, [&](Range piece) {
    F32 largest = Splat(-kInfinity);
    for (int64_t i = piece.begin; i < piece.end; i += kLanes) {
      largest = Max(largest, Load(logits + i));
    }
    if (const float most = MaxLane(largest); most > peak) {
      peak = most;
      highest = piece;
    }
  });
  ForEachPiece({0, count}, kPiece, [&](Range piece) {
    F32 part = {}, weighted = {};
    for (int64_t i = piece.begin; i < piece.end; i += kLanes) {
      const F32 below = Load(logits + i) - peak, power = Exp(below);
      part += power;
      if (sweep.extended) weighted += power * Max(below, Splat(kFarBelow));
    }
    total += SumLanes(part);
    if (sweep.extended) moment += SumLanes(weighted);
  });

  const int64_t label = sweep.labels[token];
  const bool known = label >= 0 && label < count;
  float* statistics = sweep.statistics + sweep.StatisticCount() * token;
  statistics[0] = peak + static_cast<float>(std::log(total));
  statistics[1] = known ? logits[label] : 0;
  statistics[2] = static_cast<float>(sum);
  const auto mean_below = static_cast<float>(moment / total);
  if (sweep.extended) {
    statistics[3] = static_cast<float>(std::log(total)) - mean_below;
    statistics[4] =
        static_cast<float>(std::find(logits + highest.begin, logits + highest.end, peak) - logits);
  }
  if (!sweep.coefficients) return;

  const float* c = sweep.coefficients + sweep.CoefficientCount() * token;
  const float softmax_factor = (c[0] + c[1] * statistics[0]) / static_cast<float>(total);
  const float entropy_factor = sweep.extended ? c[4] / static_cast<float>(total) : 0;
  const auto slope = [cap](auto capped) { return 1.0F - capped * capped * (1 / (cap * cap)); };
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 capped = Load(logits + i), below = capped - peak, power = Exp(below);
    F32 gradient = power * softmax_factor + c[3];
    if (entropy_factor != 0) {
      gradient -= power * (Max(below, Splat(kFarBelow)) - mean_below) * entropy_factor;
    }
    Store(logits + i, cap == 0 ? gradient : gradient * slope(capped));
  }
  if (known) logits[label] += cap == 0 ? c[2] : c[2] * slope(statistics[1]);
}

}  // namespace

void SweepLogits(const Workers& workers, const LogitSweep& sweep) {
  const Weight& weight = sweep.weight;
  const int64_t depth = weight.rows, vocabulary = weight.columns, stride = PaddedStride(vocabulary);
  if (sweep.tokens == 0) {
    if (sweep.d_weight) std::fill_n(sweep.d_weight, depth * vocabulary, 0.0F);
    return;
  }
  const int64_t most = std::clamp(kChunkLogits / stride, kLeastChunkTokens, kMostChunkTokens);
  const int64_t step = CeilDiv(sweep.tokens, CeilDiv(sweep.tokens, most));
  Scratch<float> scratch;
  const Matrix logits{{scratch.Reserve(step * stride)}, stride};
  // A row's gradient takes the place of its logits, or as bfloat16s that of their first half.
  const bool narrow = sweep.coefficients &&
                      (sweep.in_bfloat16 || MultipliesPairs(sweep.x.floats.type, step, weight));
  const Matrix d_logits =
      narrow ? Matrix{{scratch.data(), FloatType::kBFloat16}, 2 * stride} : logits;
  LongSums weight_sums(sweep.d_weight, depth * vocabulary);

  ForEachPiece({0, sweep.tokens}, step, [&](Range chunk) {
    const int64_t count = chunk.size();
    const Matrix x = sweep.x.FromRow(chunk.begin);
    Matmul(workers, x, count, weight, false, logits);
    workers.Run(workers.ThreadsFor(2 * double(count * vocabulary)), count, [&](int64_t row) {
      float* values = scratch.data() + row * stride;
      SweepToken(sweep, chunk.begin + row, values);
      if (narrow) d_logits.FromRow(row).floats.Write(0, vocabulary, values);
    });
    if (sweep.d_x) {
      const Matrix d_x = Matrix{{sweep.d_x}, depth}.FromRow(chunk.begin);
      Weight back = weight.Transposed();
      back.rounding = sweep.x_rounding;
      Matmul(workers, d_logits, count, back, false, d_x);
    }
    if (sweep.d_weight) {
      weight_sums.Step();
      const Matrix left = weight.transposed ? d_logits : x,
                   right = weight.transposed ? x : d_logits;
      const int64_t columns = weight.StoredColumns();
      Matmul(workers, left.Transposed(), weight.StoredRows(),
             Weight::Of(right, count, columns, sweep.weight_rounding), false,
             {{sweep.d_weight}, columns}, chunk.begin == 0 ? Into::kOverwrite : Into::kAdd);
    }
  });
  weight_sums.Finish();
}

}  // namespace portakern
