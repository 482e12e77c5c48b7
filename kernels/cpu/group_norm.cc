// Every sweep goes through whole rows, with a lane for each channel. Only then are a group's
// channels added up, so the size of a group costs nothing.

#include "group_norm.h"

#include <cmath>
#include <vector>

#include "channels.h"
#include "long_sums.h"

namespace portakern {
namespace {

constexpr int64_t kRowsAtOnce = 8, kPiecesPerMove = 64, kSampledRows = 16;

// A float for each channel, padded to whole vectors.
using PerChannel = std::vector<float>;

struct Pair {
  F32 first, second;
};

// One example, whose rows `threads` threads share.
template <class T>
class Example {
 public:
  Example(const Workers& workers, int64_t threads, const GroupNorm& norm, int64_t index)
      : workers_(workers),
        norm_(norm),
        threads_(threads),
        index_(index),
        start_(index * norm.rows * norm.channels),
        size_(norm.channels / norm.groups),
        padded_(RoundUp(norm.channels, kCacheLine / 4)),
        count_(double(norm.rows) * double(size_)),
        x_(static_cast<const T*>(norm.x.data) + start_),
        means_(norm.groups),
        variances_(norm.groups),
        centre_(padded_),
        gain_(padded_),
        offset_(padded_) {}

  void Forward(void* out, float* statistics) {
    Measure();
    Prepare();
    std::copy(means_.begin(), means_.end(), statistics + 2 * index_ * norm_.groups);
    std::copy(variances_.begin(), variances_.end(), statistics + (2 * index_ + 1) * norm_.groups);
    const Affine affine = AffineOf();
    Map(out, [affine, x = x_](int64_t at, int64_t c, auto count) {
      return affine.Clamped(LoadFirst(x + at, count) - Load(affine.centre + c), c);
    });
  }

  // With g the cotangent times the scale, d the distance from the mean and r the inverse
  // deviation, d_x = r g - r mean(g) - r^3 d mean(g d).
  void Backward(const GroupNormGradients& gradients) {
    const int64_t groups = norm_.groups, channels = norm_.channels, own = 2 * index_ * groups;
    if (gradients.statistics) {
      std::copy_n(gradients.statistics + own, groups, means_.begin());
      std::copy_n(gradients.statistics + own + groups, groups, variances_.begin());
    } else {
      Measure();
    }
    Prepare();
    const Affine affine = AffineOf();
    const auto read = [affine, x = x_, d_out = static_cast<const T*>(gradients.d_out) + start_](
                          int64_t at, int64_t c, auto count) {
      const F32 distance = LoadFirst(x + at, count) - Load(affine.centre + c);
      return Pair{affine.Passed(LoadFirst(d_out + at, count), distance, c), distance};
    };
    const std::vector<double> sums = Sum(1, [read](int64_t at, int64_t c, auto count) {
      const auto [cotangent, distance] = read(at, c, count);
      return Pair{cotangent, cotangent * distance};
    });

    PerChannel slopes(padded_), shifts(padded_);
    float *d_scale = gradients.d_weights + 2 * index_ * channels, *d_bias = d_scale + channels;
    for (int64_t g = 0; g < groups; ++g) {
      const double inverse = Inverse(g), rest = Rest(g);
      double total = 0, along = 0;
      for (int64_t c = g * size_; c < (g + 1) * size_; ++c) {
        const double moment = sums[padded_ + c] - rest * sums[c];
        d_scale[c] = static_cast<float>(moment * inverse);
        d_bias[c] = static_cast<float>(sums[c]);
        total += norm_.scale[c] * sums[c];
        along += norm_.scale[c] * moment;
      }
      const float* d_statistics = gradients.d_statistics;
      const double d_mean = d_statistics ? d_statistics[own + g] : 0;
      const double d_variance = d_statistics ? d_statistics[own + groups + g] : 0;
      const double slope = (2 * d_variance - inverse * inverse * inverse * along) / count_;
      const double shift = (d_mean - inverse * total) / count_ - rest * slope;
      std::fill_n(slopes.begin() + g * size_, size_, static_cast<float>(slope));
      std::fill_n(shifts.begin() + g * size_, size_, static_cast<float>(shift));
    }
    Map(gradients.d_x, [read, gain = affine.gain, slope = slopes.data(), shift = shifts.data()](
                           int64_t at, int64_t c, auto count) {
      const auto [cotangent, distance] = read(at, c, count);
      return cotangent * Load(gain + c) + (distance * Load(slope + c) + Load(shift + c));
    });
  }

 private:
  // The result, of an input's distance from `centre`.
  struct Affine {
    const float *centre, *gain, *offset;
    float ceiling;

    PK_INLINE F32 At(F32 distance, int64_t c) const {
      return MultiplyAdd(distance, Load(gain + c), Load(offset + c));
    }
    PK_INLINE F32 Clamped(F32 distance, int64_t c) const {
      const F32 y = At(distance, c);
      return ceiling > 0 ? Min(Splat(ceiling), Max(F32{}, y)) : y;
    }
    // What the clamp lets through of a cotangent.
    PK_INLINE F32 Passed(F32 cotangent, F32 distance, int64_t c) const {
      if (ceiling <= 0) return cotangent;
      const F32 y = At(distance, c);
      return ((y > 0) & (y < ceiling)) ? cotangent : F32{};
    }
  };

  Affine AffineOf() const { return {centre_.data(), gain_.data(), offset_.data(), norm_.ceiling}; }
  double Inverse(int64_t g) const { return 1 / std::sqrt(variances_[g] + norm_.epsilon); }
  // What a mean loses as a float.
  double Rest(int64_t g) const { return means_[g] - centre_[g * size_]; }

  // One sweep gives both moments, about the mean of a few rows. About 0, they would cancel.
  void Measure() {
    const auto moments = [x = x_, centre = centre_.data()](int64_t at, int64_t c, auto count) {
      const F32 distance = LoadFirst(x + at, count) - Load(centre + c);
      return Pair{distance, distance * distance};
    };
    const auto total = [&](const double* sums, int64_t g) {
      double sum = 0;
      for (int64_t c = g * size_; c < (g + 1) * size_; ++c) sum += sums[c];
      return sum;
    };
    // An odd step keeps the sample from lying down one edge of an image.
    const int64_t step = norm_.rows / kSampledRows | 1;
    const std::vector<double> sample = Sum(step, moments);
    const double share = 1 / double(CeilDiv(norm_.rows, step) * size_);
    for (int64_t g = 0; g < norm_.groups; ++g) {
      const auto estimate = static_cast<float>(total(sample.data(), g) * share);
      std::fill_n(centre_.begin() + g * size_, size_, estimate);
    }
    const std::vector<double> sums = Sum(1, moments);
    for (int64_t g = 0; g < norm_.groups; ++g) {
      const double mean = total(sums.data(), g) / count_;
      means_[g] = centre_[g * size_] + mean;
      variances_[g] = std::max(total(sums.data() + padded_, g) / count_ - mean * mean, 0.0);
    }
  }

  void Prepare() {
    for (int64_t g = 0; g < norm_.groups; ++g) {
      std::fill_n(centre_.begin() + g * size_, size_, static_cast<float>(means_[g]));
      const auto inverse = static_cast<float>(Inverse(g)), rest = static_cast<float>(Rest(g));
      for (int64_t c = g * size_; c < (g + 1) * size_; ++c) {
        gain_[c] = norm_.scale[c] * inverse;
        offset_[c] = norm_.bias[c] - rest * gain_[c];
      }
    }
  }

  int64_t RowsPerShare(int64_t rows) const {
    return std::max(CeilDiv(rows, threads_ == 1 ? 1 : 4 * threads_), 4 * kSampledRows);
  }

  // Gives [2, padded]: each channel's sums of `terms(offset, channel, count)` in every `step`th
  // row.
  template <class Terms>
  std::vector<double> Sum(int64_t step, const Terms& terms) const {
    const int64_t rows = CeilDiv(norm_.rows, step), each = RowsPerShare(rows);
    const int64_t shares = CeilDiv(rows, each), channels = norm_.channels, padded = padded_;
    Scratch<float> partial;
    partial.ReserveZeros(shares * 2 * padded);
    workers_.Run(threads_, shares, [&](int64_t share) {
      float* sums = partial.data() + share * 2 * padded;
      LongSums long_sums(sums, 2 * padded, kPiecesPerMove);
      ForEachPiece(Range{0, rows}.Piece(share, each), kRowsAtOnce, [&](Range piece) {
        long_sums.Step();
        ForEachVector({0, channels}, [=](int64_t c, auto count) {
          F32 first{}, second{};
          for (int64_t row = piece.begin; row < piece.end; ++row) {
            const Pair pair = terms(row * step * channels + c, c, count);
            first += pair.first;
            second += pair.second;
          }
          Store(sums + c, Load(sums + c) + first);
          Store(sums + padded + c, Load(sums + padded + c) + second);
        });
      });
      long_sums.Finish();
    });
    std::vector<double> totals(2 * padded);
    for (int64_t share = 0; share < shares; ++share) {
      for (int64_t i = 0; i < 2 * padded; ++i) totals[i] += partial.data()[share * 2 * padded + i];
    }
    return totals;
  }

  // Fills the example's part of `out` with `value(offset, channel, count)`.
  template <class Value>
  void Map(void* out, const Value& value) const {
    const int64_t each = RowsPerShare(norm_.rows);
    workers_.Run(threads_, CeilDiv(norm_.rows, each), [&](int64_t share) {
      // Local copies, which no store can be taken to change.
      const Value own = value;
      const int64_t channels = norm_.channels;
      T* to = static_cast<T*>(out) + start_;
      const Range rows = Range{0, norm_.rows}.Piece(share, each);
      for (int64_t at = rows.begin * channels; at < rows.end * channels; at += channels) {
        ForEachVector({0, channels}, [&](int64_t c, auto count) {
          StoreFirst(to + at + c, own(at + c, c, count), count);
        });
      }
    });
  }

  const Workers& workers_;
  const GroupNorm& norm_;
  int64_t threads_, index_, start_;
  int64_t size_, padded_;  // the channels of a group, and of a `PerChannel`
  double count_;           // the values of a group
  const T* x_;
  std::vector<double> means_, variances_;
  PerChannel centre_, gain_, offset_;
};

// A thread takes whole examples, which then stay in its cache, if there are enough to go round.
template <class Function>
void ForEachExample(const Workers& workers, const GroupNorm& norm, double cycles_per_value,
                    Function function) {
  const double values = double(norm.batch) * double(norm.rows) * double(norm.channels);
  if (values == 0) return;
  const int64_t threads = workers.ThreadsFor(values * cycles_per_value);
  const bool is_even = norm.batch % threads == 0 || norm.batch >= 4 * threads;
  norm.x.Visit([&](auto* x) {
    workers.Run(is_even ? threads : 1, norm.batch, [&](int64_t index) {
      using T = std::remove_pointer_t<decltype(x)>;
      function(Example<T>(workers, is_even ? 1 : threads, norm, index));
    });
  });
}

}  // namespace

void NormaliseGroups(const Workers& workers, const GroupNorm& norm, void* out, float* statistics) {
  std::fill_n(statistics, 2 * norm.batch * norm.groups, std::numeric_limits<float>::quiet_NaN());
  ForEachExample(workers, norm, 0.7, [&](auto example) { example.Forward(out, statistics); });
}

void NormaliseGroupsBackward(const Workers& workers, const GroupNorm& norm,
                             const GroupNormGradients& gradients) {
  std::fill_n(gradients.d_weights, 2 * norm.batch * norm.channels, 0.0F);
  ForEachExample(workers, norm, 1.4, [&](auto example) { example.Backward(gradients); });
}

}  // namespace portakern
