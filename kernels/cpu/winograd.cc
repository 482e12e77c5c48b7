// A tile of 2 x 2 results is A' [(G w G') * (B' x B)] A, where x is its 4 x 4 inputs (Lavin and
// Gray, 2015). Summed over the channels, each of the 16 elementwise products is a matrix product.
// In this smallest form, a result is still computed from its own window alone.

#include "winograd.h"

#include <vector>

#include "dense.h"
#include "long_sums.h"

namespace portakern {
namespace {

constexpr int64_t kPoints = 16, kTaps = 9;
// The tiles that are multiplied at a time, and those that are added to a weight's gradient.
constexpr int64_t kBlockTiles = int64_t{6} * kGemmRows, kSummedTiles = 64;
constexpr int64_t kSlabChannels = int64_t{16} * kGemmRows, kSlabOutputs = 64;
// With fewer, the transforms cost what the products save.
constexpr int64_t kLeastChannels = 32, kLeastTiles = 128, kLeastSide = 4;

template <size_t kSize>
using Line = std::array<F32, kSize>;
// A row of channels for each point of a square.
template <size_t kSide, class T = float>
using Square = std::array<T*, kSide * kSide>;

// B', G, A', A and G', each along one axis.
PK_INLINE Line<4> OfInputs(Line<4> x) {
  return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
}
PK_INLINE Line<4> OfTaps(Line<3> w) {
  return {w[0], (w[0] + w[2] + w[1]) * 0.5F, (w[0] + w[2] - w[1]) * 0.5F, w[2]};
}
PK_INLINE Line<2> ToResults(Line<4> m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
PK_INLINE Line<4> OfResults(Line<2> y) { return {y[0], y[0] + y[1], y[0] - y[1], -y[1]}; }
PK_INLINE Line<3> ToTaps(Line<4> m) {
  return {m[0] + (m[1] + m[2]) * 0.5F, (m[1] - m[2]) * 0.5F, m[3] + (m[1] + m[2]) * 0.5F};
}

// Applies `kAlong` to both axes of a square, for `count` channels.
template <size_t kFrom, size_t kTo, Line<kTo> (*kAlong)(Line<kFrom>), class T>
void Transform(const Square<kFrom, T>& from, const Square<kTo>& to, int64_t count) {
  for (int64_t c = 0; c < count; c += kLanes) {
    Line<kTo> rows[kFrom];
    PK_UNROLL for (size_t y = 0; y < kFrom; ++y) {
      Line<kFrom> row;
      PK_UNROLL for (size_t x = 0; x < kFrom; ++x) row[x] = Load(from[y * kFrom + x] + c);
      rows[y] = kAlong(row);
    }
    PK_UNROLL for (size_t x = 0; x < kTo; ++x) {
      Line<kFrom> column;
      PK_UNROLL for (size_t y = 0; y < kFrom; ++y) column[y] = rows[y][x];
      const Line<kTo> done = kAlong(column);
      PK_UNROLL for (size_t y = 0; y < kTo; ++y) Store(to[y * kTo + x] + c, done[y]);
    }
  }
}

template <size_t kSide, class T>
Square<kSide, T> Spaced(T* first, int64_t step) {
  Square<kSide, T> square;
  for (size_t i = 0; i < square.size(); ++i) square[i] = first + static_cast<int64_t>(i) * step;
  return square;
}

// A matrix [rows, columns] for each point.
class Planes {
 public:
  Planes(Scratch<float>& scratch, int64_t rows, int64_t columns)
      : all_(ReserveRows(scratch, kPoints * (rows | 1), columns)), rows_(rows | 1) {}

  Rows<float> operator[](int64_t point) const { return all_.From(point * rows_, 0); }
  Square<4> Row(int64_t row) const { return Spaced<4>(all_[row], rows_ * all_.stride); }
  int64_t Size() const { return kPoints * rows_ * all_.stride; }

 private:
  Rows<float> all_;
  int64_t rows_;  // odd, so that the points fall into different cache sets
};

class Tiles {
 public:
  explicit Tiles(const Windows& windows)
      : y_(windows.axes[1]),
        x_(windows.axes[2]),
        down_(CeilDiv(y_.out, 2)),
        across_(CeilDiv(x_.out, 2)),
        count_(windows.batch * down_ * across_) {}

  int64_t Count() const { return count_; }

  // A tile's 4 x 4 inputs or 2 x 2 results. `outside` stands for the pixels beyond the image.
  template <size_t kSide, class T>
  Square<kSide, T> Pixels(int64_t tile, Rows<T> images, T* outside) const {
    constexpr bool kIsInput = kSide == 4;
    const int64_t height = kIsInput ? y_.in : y_.out, width = kIsInput ? x_.in : x_.out;
    const int64_t line = tile / across_, example = line / down_;
    const int64_t top = line % down_ * 2 - (kIsInput ? y_.before : 0);
    const int64_t left = tile % across_ * 2 - (kIsInput ? x_.before : 0);
    Square<kSide, T> square;
    PK_UNROLL for (size_t i = 0; i < square.size(); ++i) {
      const int64_t y = top + static_cast<int64_t>(i / kSide),
                    x = left + static_cast<int64_t>(i % kSide);
      const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
      square[i] = is_inside ? images[(example * height + y) * width + x] : outside;
    }
    return square;
  }

 private:
  WindowAxis y_, x_;
  int64_t down_, across_, count_;
};

}  // namespace

bool TakesWinograd(const Windows& windows, int64_t outputs) {
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.size == 3 && axis.stride == 1 && axis.dilation == 1 &&
           std::min(axis.in, axis.out) >= kLeastSide;
  };
  const auto is_wide = [](int64_t count) { return count >= kLeastChannels && count % kLanes == 0; };
  const WindowAxis& depth = windows.axes[0];
  return depth.size == 1 && depth.in == 1 && depth.out == 1 && depth.before == 0 &&
         is_plain(windows.axes[1]) && is_plain(windows.axes[2]) && is_wide(windows.channels) &&
         is_wide(outputs) && Tiles(windows).Count() >= kLeastTiles;
}

void WinogradConv(const Workers& workers, const Windows& windows, int64_t outputs, const float* x,
                  const float* w, float* out) {
  const int64_t channels = windows.channels, size = kPoints * channels * outputs;
  Strips weight;
  weight.Reserve(kPoints * channels, outputs);
  workers.Run(workers.ThreadsFor(double(size)), CeilDiv(outputs, kGemmColumns), [&](int64_t i) {
    const Range strip = Range{0, outputs}.Piece(i, kGemmColumns);
    for (int64_t c = 0; c < channels; ++c) {
      Transform<3, 4, OfTaps>(Spaced<3>(w + c * outputs + strip.begin, channels * outputs),
                              Spaced<4>(weight.At(c, strip.begin), channels * kGemmColumns),
                              strip.size());
    }
  });
  const Tiles tiles(windows);
  const std::vector<float> zeros(channels);
  ForEachBlock(workers, tiles.Count(), size, [&](Range some) {
    thread_local Scratch<float> input_scratch, product_scratch, unused_scratch;
    const Planes inputs(input_scratch, kBlockTiles, channels);
    const Planes products(product_scratch, kBlockTiles, outputs);
    float* unused = unused_scratch.Reserve(outputs);
    ForEachPiece(some, kBlockTiles, [&](Range block) {
      for (int64_t t = 0; t < block.size(); ++t) {
        const auto pixels =
            tiles.Pixels<4, const float>(block.begin + t, {x, channels}, zeros.data());
        Transform<4, 4, OfInputs>(pixels, inputs.Row(t), channels);
      }
      for (int64_t point = 0; point < kPoints; ++point) {
        weight.Multiply({inputs[point].data, inputs[point].stride}, block.size(),
                        {point * channels, (point + 1) * channels}, {0, outputs}, products[point]);
      }
      for (int64_t t = 0; t < block.size(); ++t) {
        const auto pixels = tiles.Pixels<2, float>(block.begin + t, {out, outputs}, unused);
        Transform<4, 2, ToResults>(products.Row(t), pixels, outputs);
      }
    });
  });
}

// It is the cotangent's convolution with the taps reversed, and each transposed.
void WinogradInputGradient(const Workers& workers, const Windows& windows, int64_t outputs,
                           const float* d_out, const float* w, float* d_x) {
  const int64_t channels = windows.channels, size = channels * outputs;
  Scratch<float> reversed;
  reversed.Reserve(kTaps * size);
  workers.Run(workers.ThreadsFor(double(kTaps * size)), kTaps, [&](int64_t tap) {
    TransposeBlock({w + tap * size, outputs},
                   {reversed.data() + (kTaps - 1 - tap) * size, channels}, channels, outputs);
  });
  Windows back = windows;
  back.channels = outputs;
  for (WindowAxis& axis : back.axes) {
    std::swap(axis.in, axis.out);
    axis.before = axis.size - 1 - axis.before;
  }
  WinogradConv(workers, back, channels, d_out, reversed.data(), d_x);
}

void WinogradWeightGradient(const Workers& workers, const Windows& windows, int64_t outputs,
                            const float* x, const float* d_out, float* d_w) {
  const int64_t channels = windows.channels;
  const Tiles tiles(windows);
  const std::vector<float> zeros(std::max(channels, outputs));
  const Slabs slabs{channels, outputs, kSlabChannels, kSlabOutputs, kTaps};
  SumBySlabs(workers, tiles.Count(), slabs, d_w,
             [&](Range run, Range down, Range across, float* to) {
               thread_local Scratch<float> input_scratch, result_scratch, sum_scratch;
               const Planes inputs(input_scratch, kSummedTiles, down.size());
               const Planes results(result_scratch, kSummedTiles, across.size());
               const Planes sums(sum_scratch, down.size(), across.size());
               std::fill_n(sums[0].data, sums.Size(), 0.0F);
               LongSums long_sums(sums[0].data, sums.Size());
               const Rows<const float> left{x + down.begin, channels},
                   right{d_out + across.begin, outputs};
               ForEachPiece(run, kSummedTiles, [&](Range block) {
                 for (int64_t t = 0; t < block.size(); ++t) {
                   Transform<4, 4, OfInputs>(tiles.Pixels<4>(block.begin + t, left, zeros.data()),
                                             inputs.Row(t), down.size());
                   Transform<2, 4, OfResults>(tiles.Pixels<2>(block.begin + t, right, zeros.data()),
                                              results.Row(t), across.size());
                 }
                 long_sums.Step();
                 for (int64_t point = 0; point < kPoints; ++point) {
                   Gemm({inputs[point].data, 1, inputs[point].stride}, results[point], sums[point],
                        down.size(), block.size(), across.size(), Into::kAdd);
                 }
               });
               long_sums.Finish();
               for (int64_t c = 0; c < down.size(); ++c) {
                 Transform<4, 3, ToTaps>(
                     sums.Row(c), Spaced<3>(to + c * outputs, channels * outputs), across.size());
               }
             });
}

}  // namespace portakern
