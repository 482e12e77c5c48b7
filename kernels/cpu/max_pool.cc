#include "max_pool.h"

#include <vector>

#include "channels.h"

namespace portakern {
namespace {

constexpr int64_t kPadding = -1;

// Calls `function(pixel, taps)` for each window in some rows of one example's result. `taps` holds
// the offset of each of the window's pixels in the example, in order, or kPadding.
template <class Function>
PK_INLINE void ForEachWindow(const Windows& windows, Range rows, Function function) {
  const auto [depth, height, width] = windows.axes;
  std::vector<int64_t> starts, taps(windows.Taps());
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    starts.clear();
    for (int64_t i = 0; i < depth.size; ++i) {
      for (int64_t j = 0; j < height.size; ++j) {
        const int64_t z = depth.Place(row / height.out, i), y = height.Place(row % height.out, j);
        const bool is_inside = z >= 0 && z < depth.in && y >= 0 && y < height.in;
        starts.push_back(is_inside ? (z * height.in + y) * width.in : kPadding);
      }
    }
    for (int64_t column = 0; column < width.out; ++column) {
      int64_t* tap = taps.data();
      for (const int64_t start : starts) {
        for (int64_t k = 0; k < width.size; ++k) {
          const int64_t x = width.Place(column, k);
          const bool is_inside = start != kPadding && x >= 0 && x < width.in;
          *tap++ = is_inside ? (start + x) * windows.channels : kPadding;
        }
      }
      function(row * width.out + column, taps);
    }
  }
}

int64_t ThreadsFor(const Workers& workers, const Windows& windows, double cycles_per_tap) {
  const int64_t vectors = windows.batch * CeilDiv(windows.channels, kLanes);
  return workers.ThreadsFor(double(vectors) * double(windows.ResultPixels()) *
                            double(windows.Taps()) * cycles_per_tap);
}

}  // namespace

void MaxPool(const Workers& workers, const Windows& windows, const float* x, float* out) {
  const int64_t channels = windows.channels, rows = windows.axes[0].out * windows.axes[1].out;
  if (windows.batch * windows.ResultPixels() * channels == 0) return;
  const int64_t threads = ThreadsFor(workers, windows, 2);
  const int64_t step = CeilDiv(rows, CeilDiv(4 * threads, windows.batch));
  const int64_t bands = CeilDiv(rows, step);
  workers.Run(threads, windows.batch * bands, [&](int64_t task) {
    const float* from = x + task / bands * windows.InputPixels() * channels;
    float* to = out + task / bands * windows.ResultPixels() * channels;
    const Range band = Range{0, rows}.Piece(task % bands, step);
    ForEachWindow(windows, band, [=](int64_t pixel, const std::vector<int64_t>& taps) {
      ForEachVector({0, channels}, [&](int64_t c, auto count) {
        F32 largest = Splat(-kInfinity);
        I32 has_nan{};
        for (const int64_t tap : taps) {
          if (tap == kPadding) continue;
          const F32 value = LoadFirst(from + tap + c, count);
          largest = Max(largest, value);
          has_nan |= value != value;  // NOLINT(misc-redundant-expression)
        }
        StoreFirst(to + pixel * channels + c, BitCast<F32>(BitCast<I32>(largest) | has_nan), count);
      });
    });
  });
}

// Windows overlap, so a task takes whole examples, of some of the channels.
void MaxPoolBackward(const Workers& workers, const Windows& windows, const float* x,
                     const float* d_out, float* d_x) {
  const int64_t channels = windows.channels, size = windows.InputPixels() * channels;
  if (windows.batch * size == 0) return;
  const int64_t threads = ThreadsFor(workers, windows, 5);
  const int64_t step = RoundUp(CeilDiv(channels, CeilDiv(threads, windows.batch)), kCacheLine / 4);
  const int64_t blocks = CeilDiv(channels, step);
  workers.Run(threads, windows.batch * blocks, [&](int64_t task) {
    const Range block = Range{0, channels}.Piece(task % blocks, step);
    const float* from = x + task / blocks * size;
    const float* cotangents = d_out + task / blocks * windows.ResultPixels() * channels;
    float* to = d_x + task / blocks * size;
    // Pixels are cleared just before their first use, so that they are still in the cache.
    int64_t cleared = 0;
    const auto clear_through = [&](int64_t last) {
      for (; cleared <= last; cleared += channels) {
        ForEachVector(block, [&](int64_t c, auto n) { StoreFirst(to + cleared + c, F32{}, n); });
      }
    };
    const Range rows{0, windows.axes[0].out * windows.axes[1].out};
    ForEachWindow(windows, rows, [&](int64_t pixel, const std::vector<int64_t>& taps) {
      clear_through(*std::max_element(taps.begin(), taps.end()));
      ForEachVector(block, [&](int64_t c, auto count) {
        // As in XLA's select-and-scatter, a tap takes over unless the chosen one is at least as
        // large. So the first of equals wins, and a NaN yields to whatever follows it.
        F32 largest = Splat(-kInfinity);
        I32 chosen{}, index{};
        for (const int64_t tap : taps) {
          const F32 value = tap == kPadding ? Splat(-kInfinity) : LoadFirst(from + tap + c, count);
          const I32 stays = largest >= value;
          largest = stays ? largest : value;
          chosen = stays ? chosen : index;
          index += 1;
        }
        const F32 cotangent = LoadFirst(cotangents + pixel * channels + c, count);
        for (const int64_t tap : taps) {
          const F32 share = chosen == 0 ? cotangent : F32{};
          chosen -= 1;
          if (tap == kPadding) continue;
          StoreFirst(to + tap + c, LoadFirst(to + tap + c, count) + share, count);
        }
      });
    });
    clear_through(size - channels);
  });
}

}  // namespace portakern
