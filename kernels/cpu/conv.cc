// A convolution is a product whose rows are the windows' values (im2col). Only a block of those
// rows exists at a time.

#include "conv.h"

#include <vector>

#include "dense.h"
#include "winograd.h"

namespace portakern {
namespace {

using Point = std::array<int64_t, 3>;
// As much of the windows as is gathered at a time.
constexpr int64_t kMostGathered = 3 * kDensePiece;

// Calls function(point) for each point below `sizes`, in order.
template <class Function>
void ForEachPoint(Point sizes, Function function) {
  for (int64_t z = 0; z < sizes[0]; ++z) {
    for (int64_t y = 0; y < sizes[1]; ++y) {
      for (int64_t x = 0; x < sizes[2]; ++x) function(Point{z, y, x});
    }
  }
}

// Evenly spaced pixels in each of a batch of images.
struct Grid {
  Point counts, steps, origin, image;

  int64_t Pixels() const { return counts[0] * counts[1] * counts[2]; }
  int64_t Index(int64_t example, Point at) const {
    return ((example * image[0] + at[0]) * image[1] + at[1]) * image[2] + at[2];
  }

  // Calls function(some, example, place) for each line's share of `pixels`. `some` counts from the
  // first of those, and `place` is where it begins.
  template <class Function>
  PK_INLINE void ForEachLine(Range pixels, Function function) const {
    for (int64_t i = 0; i < pixels.size();) {
      const int64_t line = (pixels.begin + i) / counts[2], plane = line / counts[1];
      const Point at{plane % counts[0], line % counts[1], (pixels.begin + i) % counts[2]};
      const Range some{i, std::min(i + counts[2] - at[2], pixels.size())};
      Point place;
      for (size_t a = 0; a < 3; ++a) place[a] = origin[a] + at[a] * steps[a];
      function(some, plane / counts[0], place);
      i = some.end;
    }
  }
};

// The matrix with a row for each pixel of a grid, and a column for each channel of each tap.
class Patches {
 public:
  Patches(const float* images, int64_t channels, Grid grid)
      : images_(images), channels_(channels), grid_(grid) {}

  int64_t Depth() const { return depth_; }

  // Neighbouring taps are joined, and copied as one.
  void AddTap(Point offset) {
    const auto follows = [&](const Run& run) {
      return offset == Point{run.offset[0], run.offset[1], run.offset[2] + run.taps};
    };
    if (runs_.empty() || !follows(runs_.back())) runs_.push_back({offset, 0, depth_});
    ++runs_.back().taps;
    depth_ += channels_;
  }

  void operator()(Range rows, Range columns, Rows<float> to) const {
    for (const Run& run : runs_) {
      const Range wanted = columns.Within({run.column, run.column + run.taps * channels_});
      if (wanted.empty()) continue;
      const int64_t count = wanted.size(), skipped = wanted.begin - columns.begin;
      // Whole vectors may be copied where there is room, since later runs overwrite the excess.
      const int64_t rounded = RoundUp(count, kLanes);
      const bool has_room = skipped + rounded <= to.stride;
      grid_.ForEachLine(rows, [&](Range some, int64_t example, Point at) {
        const Point start{at[0] + run.offset[0], at[1] + run.offset[1], 0};
        const auto is_inside = [&](size_t a) { return start[a] >= 0 && start[a] < grid_.image[a]; };
        const int64_t length = is_inside(0) && is_inside(1) ? grid_.image[2] * channels_ : 0;
        const float* line = images_ + (length ? grid_.Index(example, start) * channels_ : 0);
        int64_t first = (at[2] + run.offset[2]) * channels_ + wanted.begin - run.column;
        for (int64_t r = some.begin; r < some.end; ++r, first += grid_.steps[2] * channels_) {
          float* row = to[r] + skipped;
          if (has_room && first >= 0 && first + rounded <= length) {
            for (int64_t i = 0; i < count; i += kLanes) Store(row + i, Load(line + first + i));
            continue;
          }
          const Range seen = Range{first, first + count}.Within({0, length});
          if (seen.size() != count) std::fill_n(row, count, 0.0F);
          if (!seen.empty())
            std::copy_n(line + seen.begin, seen.size(), row + (seen.begin - first));
        }
      });
    }
  }

 private:
  struct Run {
    Point offset;
    int64_t taps, column;
  };

  const float* images_;
  int64_t channels_, depth_ = 0;
  Grid grid_;
  std::vector<Run> runs_;
};

Point Each(const Windows& windows, int64_t WindowAxis::* field) {
  return {windows.axes[0].*field, windows.axes[1].*field, windows.axes[2].*field};
}

Patches PatchesOf(const Windows& windows, const float* x) {
  Patches patches(x, windows.channels,
                  {Each(windows, &WindowAxis::out),
                   Each(windows, &WindowAxis::stride),
                   {},
                   Each(windows, &WindowAxis::in)});
  ForEachPoint(Each(windows, &WindowAxis::size), [&](Point tap) {
    for (size_t a = 0; a < 3; ++a) tap[a] = windows.axes[a].Place(0, tap[a]);
    patches.AddTap(tap);
  });
  return patches;
}

// Writes patches * weight to the pixels `places` of `out`.
void MultiplyPatches(const Workers& workers, const Patches& patches, const Strips& weight,
                     int64_t batch, const Grid& places, int64_t columns, float* out) {
  const int64_t depth = patches.Depth();
  ForEachBlock(workers, batch * places.Pixels(), (depth + 1) * columns, [&](Range rows) {
    thread_local Scratch<float> left_scratch, sum_scratch;
    const Rows<float> left = ReserveRows(left_scratch, rows.size(), std::min(depth, kMostGathered));
    const bool is_in_place = places.counts == places.image && columns % kLanes == 0;
    const Rows<float> sums = is_in_place ? Rows<float>{out, columns}.From(rows.begin, 0)
                                         : ReserveRows(sum_scratch, rows.size(), columns);
    if (depth == 0) std::fill_n(sums.data, rows.size() * sums.stride, 0.0F);
    ForEachPiece({0, depth}, kMostGathered, [&](Range down) {
      patches(rows, down, left);
      weight.Multiply({left.data, left.stride}, rows.size(), down, {0, columns}, sums,
                      down.begin ? Into::kAdd : Into::kOverwrite);
    });
    if (is_in_place) return;
    places.ForEachLine(rows, [&](Range some, int64_t example, Point at) {
      for (int64_t r = some.begin; r < some.end; ++r, at[2] += places.steps[2]) {
        std::copy_n(sums[r], columns, out + places.Index(example, at) * columns);
      }
    });
  });
}

}  // namespace

void Conv(const Workers& workers, const Windows& windows, int64_t outputs, const float* x,
          const float* w, float* out) {
  if (TakesWinograd(windows, outputs)) return WinogradConv(workers, windows, outputs, x, w, out);
  const Patches patches = PatchesOf(windows, x);
  const Point sizes = Each(windows, &WindowAxis::out);
  Strips weight;
  weight.Pack(workers, {w, outputs}, patches.Depth(), outputs);
  MultiplyPatches(workers, patches, weight, windows.batch, {sizes, {1, 1, 1}, {}, sizes}, outputs,
                  out);
}

// The inputs that are a whole number of strides apart meet the same taps. So each such phase is a
// convolution of the cotangent with those taps alone, and no product is spent on inserted zeros.
void ConvInputGradient(const Workers& workers, const Windows& windows, int64_t outputs,
                       const float* d_out, const float* w, float* d_x) {
  if (TakesWinograd(windows, outputs)) {
    return WinogradInputGradient(workers, windows, outputs, d_out, w, d_x);
  }
  const Point inputs = Each(windows, &WindowAxis::in), strides = Each(windows, &WindowAxis::stride);
  const int64_t channels = windows.channels;
  Point phases;
  for (size_t a = 0; a < 3; ++a) phases[a] = std::min(strides[a], inputs[a]);
  Strips weight;
  ForEachPoint(phases, [&](Point phase) {
    Point counts;
    for (size_t a = 0; a < 3; ++a) counts[a] = CeilDiv(inputs[a] - phase[a], strides[a]);
    Patches patches(d_out, outputs, {counts, {1, 1, 1}, {}, Each(windows, &WindowAxis::out)});
    std::vector<int64_t> taps;
    int64_t tap = windows.Taps();
    // From the last tap back, so that the cotangent is read forwards.
    ForEachPoint(Each(windows, &WindowAxis::size), [&](Point offset) {
      --tap;
      for (size_t a = 0; a < 3; ++a) {
        const WindowAxis& axis = windows.axes[a];
        const int64_t distance = phase[a] - axis.Place(0, axis.size - 1 - offset[a]);
        if (distance % axis.stride) return;
        offset[a] = distance / axis.stride;
      }
      patches.AddTap(offset);
      taps.push_back(tap);
    });
    weight.Reserve(patches.Depth(), channels);
    workers.Run(workers.ThreadsFor(double(patches.Depth() * channels)),
                static_cast<int64_t>(taps.size()), [&](int64_t i) {
                  weight.Fill({w + taps[i] * channels * outputs, 1, outputs},
                              {i * outputs, (i + 1) * outputs}, {0, channels});
                });
    MultiplyPatches(workers, patches, weight, windows.batch, {counts, strides, phase, inputs},
                    channels, d_x);
  });
}

void ConvWeightGradient(const Workers& workers, const Windows& windows, int64_t outputs,
                        const float* x, const float* d_out, float* d_w) {
  if (TakesWinograd(windows, outputs)) {
    return WinogradWeightGradient(workers, windows, outputs, x, d_out, d_w);
  }
  const Patches patches = PatchesOf(windows, x);
  WeightGradient(workers, std::cref(patches), d_out, windows.batch * windows.ResultPixels(),
                 patches.Depth(), outputs, d_w);
}

}  // namespace portakern
