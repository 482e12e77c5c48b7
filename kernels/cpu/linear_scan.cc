#include <numeric>

#include "scans.h"

namespace portakern {
namespace {

// Memory is the limit, and it is read fastest in long rows.
constexpr int64_t kWidestStrip = 1024;
constexpr int64_t kLeastTaskValues = 1 << 13;

// Some channels of one sequence.
struct LinearStrip {
  const LinearScan& scan;
  int64_t sequence;
  Range channels;

  int64_t State() const { return sequence * scan.channels + channels.begin; }

  // Where the row that the scan takes at `step` starts.
  int64_t Row(int64_t step) const {
    const int64_t token = scan.reverse ? scan.tokens - 1 - step : step;
    return (sequence * scan.tokens + token) * scan.channels + channels.begin;
  }
};

template <class Function>
void ForEachStrip(const Workers& workers, const LinearScan& scan, Function function) {
  if (scan.batch == 0 || scan.channels == 0) return;
  const int64_t threads =
      workers.ThreadsFor(double(scan.batch) * double(scan.tokens) * double(scan.channels));
  // As few strips as give each thread the same number.
  const int64_t wanted =
      RoundUp(CeilDiv(scan.channels, kWidestStrip), threads / std::gcd(threads, scan.batch));
  const int64_t width = RoundUp(CeilDiv(scan.channels, wanted), kCacheLine / 2);
  const int64_t strips = CeilDiv(scan.channels, width);
  const Range all{0, scan.batch * strips};
  const int64_t each = CeilDiv(kLeastTaskValues, (scan.tokens + 1) * width);
  workers.Run(threads, CeilDiv(all.end, each), [&](int64_t task) {
    const Range own = all.Piece(task, each);
    for (int64_t i = own.begin; i < own.end; ++i) {
      function(LinearStrip{scan, i / strips, Range{0, scan.channels}.Piece(i % strips, width)});
    }
  });
}

// Hands `function` a function that gives any buffer's data in the type of `like`.
template <class Function>
void WithType(Floats like, Function function) {
  like.Visit([&](auto* data) {
    function([](Floats floats) { return static_cast<decltype(data)>(floats.data); });
  });
}

}  // namespace

void RunLinearScan(const Workers& workers, const LinearScan& scan, Floats out, float* last_state) {
  ForEachStrip(workers, scan, [&](const LinearStrip& strip) {
    const int64_t count = strip.channels.size();
    alignas(kCacheLine) float h[kWidestStrip];
    Floats{scan.arrays.state}.Read(strip.State(), count, h);
    WithType(out, [&](auto typed) {
      for (int64_t step = 0; step < scan.tokens; ++step) {
        const int64_t row = strip.Row(step);
        const auto *decay = typed(scan.arrays.decay) + row, *x = typed(scan.arrays.x) + row;
        auto* to = typed(out) + row;
        for (int64_t i = 0; i < count; i += kLanes) {
          const int64_t rest = count - i;
          const F32 next =
              MultiplyAdd(LoadFirst(decay + i, rest), Load(h + i), LoadFirst(x + i, rest));
          Store(h + i, next);
          StoreFirst(to + i, next, rest);
        }
      }
    });
    Floats{last_state}.Write(strip.State(), count, h);
  });
}

void LinearScanBackward(const Workers& workers, const LinearScan& scan, Floats d_out,
                        const float* d_last_state, const LinearArrays& gradients) {
  ForEachStrip(workers, scan, [&](const LinearStrip& strip) {
    const int64_t count = strip.channels.size();
    alignas(kCacheLine) float d_h[kWidestStrip];
    Floats{const_cast<float*>(d_last_state)}.Read(strip.State(), count, d_h);
    WithType(d_out, [&](auto typed) {
      const auto retreat = [&](int64_t row, const auto* before) {
        const auto *decay = typed(scan.arrays.decay) + row, *given = typed(d_out) + row;
        auto *d_decay = typed(gradients.decay) + row, *d_x = typed(gradients.x) + row;
        for (int64_t i = 0; i < count; i += kLanes) {
          const int64_t rest = count - i;
          const F32 total = Load(d_h + i) + LoadFirst(given + i, rest);
          Store(d_h + i, total * LoadFirst(decay + i, rest));
          StoreFirst(d_decay + i, total * LoadFirst(before + i, rest), rest);
          StoreFirst(d_x + i, total, rest);
        }
      };
      for (int64_t step = scan.tokens - 1; step > 0; --step) {
        retreat(strip.Row(step), typed(scan.arrays.x) + strip.Row(step - 1));
      }
      if (scan.tokens > 0) retreat(strip.Row(0), scan.arrays.state + strip.State());
    });
    Floats{gradients.state}.Write(strip.State(), count, d_h);
  });
}

}  // namespace portakern
