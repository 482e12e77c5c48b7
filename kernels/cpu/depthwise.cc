// Each row of the source is packed once, as float32, into one plane for each vector of channels,
// with its padding in place and its stride taken out. Every tap then reads consecutive vectors, so
// one inner loop serves every window, stride, dilation and dtype.

#include "depthwise.h"

#include <vector>

#include "long_sums.h"

namespace portakern {
namespace {

constexpr int kChains = 9;  // enough sums at once to hide the latency of a multiply-add
constexpr int64_t kMostColumns = 64, kMostChannels = 256, kLineFloats = kCacheLine / 4;
constexpr int64_t kPixelsAhead = 4;         // the processor does not foresee pixels that lie apart
constexpr int64_t kPackedFloats = 1 << 16;  // half of a small L2 cache

struct Tap {
  int64_t weight;  // what it adds to the index of a row of the weights
  int64_t shift;
};

// Along one axis, result i of `count` lies at `first + i * step` in the target. It sums the source
// at `i * stride + shift` over the taps, whose shifts ascend.
struct Walk {
  int64_t source, target, count, first, step, stride;
  std::vector<Tap> taps;
};
using Walks = std::array<Walk, 3>;

int64_t WeightStride(const Windows& windows, int axis) {
  return axis == 2 ? 1 : windows.axes[axis + 1].size * WeightStride(windows, axis + 1);
}

Walks Forwards(const Windows& windows) {
  Walks walks;
  for (int a = 0; a < 3; ++a) {
    const WindowAxis& axis = windows.axes[a];
    walks[a] = {axis.in, axis.out, axis.out, 0, 1, axis.stride, {}};
    for (int64_t tap = 0; tap < axis.size; ++tap) {
      walks[a].taps.push_back({tap * WeightStride(windows, a), axis.Place(0, tap)});
    }
  }
  return walks;
}

// The inputs at `phase` modulo the stride all meet the same taps, at consecutive results.
Walk Backwards(const Windows& windows, int a, int64_t phase) {
  const WindowAxis& axis = windows.axes[a];
  Walk walk{axis.out, axis.in, CeilDiv(axis.in - phase, axis.stride), phase, axis.stride, 1, {}};
  for (int64_t tap = axis.size - 1; tap >= 0; --tap) {
    const int64_t distance = phase - axis.Place(0, tap);
    if (distance % axis.stride != 0) continue;
    walk.taps.push_back({tap * WeightStride(windows, a), distance / axis.stride});
  }
  return walk;
}

// The largest piece, if `count` is cut evenly into the fewest of at most `most`.
int64_t EvenPiece(int64_t count, int64_t most) {
  return count <= most ? count : CeilDiv(count, CeilDiv(count, most));
}

// Columns of the source, a stride apart, that neighbouring taps share.
struct Run {
  int64_t shift;
  int64_t extra;  // how many it holds beyond one for each result
};

// Cuts the work into strips, each a part of one row of results, and the channels into blocks.
// A task is one block of a share of the strips.
struct StripPlan {
  StripPlan(const Workers& workers, const Windows& windows, Walks all)
      : walks(std::move(all)), channels(windows.channels), taps(windows.Taps()) {
    const auto& [depth, height, width] = walks;
    columns = EvenPiece(width.count, kMostColumns);
    tiles = CeilDiv(width.count, columns);
    strips = windows.batch * tiles * depth.count * height.count;
    rows = static_cast<int64_t>(depth.taps.size() * height.taps.size());
    LayOutRuns();
    const int64_t fitting = kPackedFloats * kLanes / (std::max<int64_t>(rows, 1) * plane);
    block =
        RoundUp(EvenPiece(channels, std::clamp(fitting, kLineFloats, kMostChannels)), kLineFloats);
    blocks = CeilDiv(channels, block);
    const double vectors = double(strips) * double(columns) * double(CeilDiv(channels, kLanes));
    threads = workers.ThreadsFor(vectors * (4 + double(rows) * double(width.taps.size()) / 2));
    step = CeilDiv(strips, threads == 1 ? 1 : CeilDiv(4 * threads, blocks));
    shares = CeilDiv(strips, step);
  }

  Range ChannelsOf(int64_t task) const { return Range{0, channels}.Piece(task % blocks, block); }
  Range StripsOf(int64_t task) const { return Range{0, strips}.Piece(task / blocks, step); }

  Walks walks;
  int64_t channels, taps;
  int64_t columns = 0, tiles = 0, strips = 0;
  int64_t rows = 0;  // of the source, that one strip reads
  std::vector<Run> runs;
  std::vector<int64_t> places;  // of each tap along the width, in a plane
  int64_t plane = 0;            // in floats
  int64_t block = 0, blocks = 0, threads = 0, step = 0, shares = 0;

 private:
  void LayOutRuns() {
    const Walk& width = walks[2];
    std::vector<size_t> owners;
    for (const Tap& tap : width.taps) {
      const auto reaches = [&](const Run& run) {
        const int64_t distance = tap.shift - run.shift;
        return distance % width.stride == 0 && distance / width.stride <= run.extra + columns;
      };
      owners.push_back(std::find_if(runs.begin(), runs.end(), reaches) - runs.begin());
      if (owners.back() == runs.size()) runs.push_back({tap.shift, 0});
      Run& run = runs[owners.back()];
      run.extra = (tap.shift - run.shift) / width.stride;
      places.push_back(run.extra * kLanes);
    }
    std::vector<int64_t> starts{0};
    for (const Run& run : runs) starts.push_back(starts.back() + (columns + run.extra) * kLanes);
    for (size_t i = 0; i < places.size(); ++i) places[i] += starts[owners[i]];
    plane = PaddedStride(starts.back());
  }
};

// `count` pixels of a row of `size`, from `first` on and `stride` apart. Those outside are zeros.
struct Pixels {
  int64_t size, first, stride, count;
};

// Writes `wanted` channels of the pixels, of `channels` each, into planes `plane` floats apart.
void Pack(Floats row, Pixels pixels, int64_t channels, int64_t wanted, float* to, int64_t plane) {
  row.Visit([=](const auto* from) {
    for (int64_t i = 0; i < pixels.count; ++i) {
      const int64_t column = pixels.first + i * pixels.stride;
      float* place = to + i * kLanes;
      if (column < 0 || column >= pixels.size) {
        for (int64_t c = 0; c < wanted; c += kLanes, place += plane) Store(place, F32{});
        continue;
      }
      const auto* pixel = from + column * channels;
      const int64_t ahead = kPixelsAhead * pixels.stride * channels * int64_t{sizeof(*from)};
      int64_t c = 0;
      for (; c + kLanes <= wanted; c += kLanes, place += plane) {
        Prefetch(pixel + c, ahead);
        Store(place, Load(pixel + c));
      }
      if (c < wanted) Store(place, LoadFirst(pixel + c, wanted - c));
    }
  });
}

// One tap of a strip: where it starts in the first plane, and where its weights do, in floats.
struct Term {
  int64_t source, weight;
};

// Holds the packed rows that a strip reads. The next strip finds most of its own among them.
class PackedStrip {
 public:
  PackedStrip(const StripPlan& plan, Floats source, Range channels)
      : plan_(plan),
        source_(source.From(channels.begin)),
        channels_(channels.size()),
        slot_(CeilDiv(channels_, kLanes) * plan.plane),
        held_(plan.rows, -1) {
    thread_local Scratch<float> scratch;
    packed_ = scratch.Reserve(std::max<int64_t>(plan.rows, 1) * slot_);
  }

  void MoveTo(int64_t strip) {
    const auto& [depth, height, width] = plan_.walks;
    const int64_t h = strip % height.count, d = strip / height.count % depth.count;
    const int64_t tile = strip / (height.count * depth.count), example = tile / plan_.tiles;
    if (std::exchange(tile_, tile) != tile) std::fill(held_.begin(), held_.end(), -1);
    columns_ = Range{0, width.count}.Piece(tile % plan_.tiles, plan_.columns);
    const int64_t layer = example * depth.target + depth.first + d * depth.step;
    const int64_t row = layer * height.target + height.first + h * height.step;
    target_ = row * width.target + width.first + columns_.begin * width.step;

    wanted_.clear();
    for (const Tap& outer : depth.taps) {
      for (const Tap& inner : height.taps) {
        const int64_t z = d * depth.stride + outer.shift, y = h * height.stride + inner.shift;
        if (z < 0 || z >= depth.source || y < 0 || y >= height.source) continue;
        wanted_.push_back(
            {outer.weight + inner.weight, (example * depth.source + z) * height.source + y});
      }
    }
    terms_.resize(wanted_.size() * width.taps.size());
    Term* term = terms_.data();
    for (const Row& each : wanted_) {
      const int64_t start = Hold(each.index) * slot_;
      for (size_t i = 0; i < width.taps.size(); ++i) {
        *term++ = {start + plan_.places[i], (each.weight + width.taps[i].weight) * kLanes};
      }
    }
  }

  const float* Plane(int64_t vector) const { return packed_ + vector * plan_.plane; }
  const std::vector<Term>& terms() const { return terms_; }
  int64_t columns() const { return columns_.size(); }
  int64_t target() const { return target_; }  // the pixel of its first result

 private:
  struct Row {
    int64_t weight, index;
  };

  // Gives the row's slot.
  int64_t Hold(int64_t row) {
    auto slot = std::find(held_.begin(), held_.end(), row);
    if (slot != held_.end()) return slot - held_.begin();
    slot = std::find_if(held_.begin(), held_.end(), [&](int64_t held) {
      return std::none_of(wanted_.begin(), wanted_.end(), [=](Row r) { return r.index == held; });
    });
    *slot = row;
    const Walk& width = plan_.walks[2];
    const Floats from = source_.From(row * width.source * plan_.channels);
    float* to = packed_ + (slot - held_.begin()) * slot_;
    for (const Run& run : plan_.runs) {
      const int64_t first = columns_.begin * width.stride + run.shift;
      const Pixels pixels{width.source, first, width.stride, columns() + run.extra};
      Pack(from, pixels, plan_.channels, channels_, to, plan_.plane);
      to += (plan_.columns + run.extra) * kLanes;
    }
    return slot - held_.begin();
  }

  const StripPlan& plan_;
  Floats source_;
  int64_t channels_, slot_;
  float* packed_ = nullptr;
  std::vector<int64_t> held_;  // the row in each slot
  std::vector<Row> wanted_;
  std::vector<Term> terms_;
  Range columns_;
  int64_t tile_ = -1, target_ = 0;
};

template <int kColumns>
PK_INLINE void SumTaps(const float* plane, const std::vector<Term>& terms, const float* weights,
                       float* to, int64_t stride) {
  F32 sums[kColumns] = {};
  for (const Term& term : terms) {
    const F32 weight = Load(weights + term.weight);
    const float* from = plane + term.source;
    PK_UNROLL for (int i = 0; i < kColumns; ++i) {
      sums[i] = MultiplyAdd(Load(from + i * kLanes), weight, sums[i]);
    }
  }
  PK_UNROLL for (int i = 0; i < kColumns; ++i) Store(to + i * stride, sums[i]);
}

template <int kTerms>
PK_INLINE void SumColumns(const float* plane, const Term* terms, const float* cotangents,
                          int64_t columns, float* d_weights) {
  F32 sums[kTerms] = {};
  const float* from[kTerms];
  PK_UNROLL for (int t = 0; t < kTerms; ++t) from[t] = plane + terms[t].source;
  for (int64_t i = 0; i < columns * kLanes; i += kLanes) {
    const F32 cotangent = Load(cotangents + i);
    PK_UNROLL for (int t = 0; t < kTerms; ++t) {
      sums[t] = MultiplyAdd(Load(from[t] + i), cotangent, sums[t]);
    }
  }
  PK_UNROLL for (int t = 0; t < kTerms; ++t) {
    float* total = d_weights + terms[t].weight;
    Store(total, Load(total) + sums[t]);
  }
}

void Correlate(const Workers& workers, const StripPlan& plan, Floats source, Floats w,
               Floats target) {
  workers.Run(plan.threads, plan.blocks * plan.shares, [&](int64_t task) {
    const Range channels = plan.ChannelsOf(task), strips = plan.StripsOf(task);
    const int64_t vectors = CeilDiv(channels.size(), kLanes), stride = PaddedStride(plan.block);
    const int64_t taps = plan.taps * kLanes, step = plan.walks[2].step;
    thread_local Scratch<float> scratch;
    float* results = scratch.Reserve(plan.columns * stride + vectors * taps);
    float* weights = results + plan.columns * stride;
    const Pixels every_tap{plan.taps, 0, 1, plan.taps};
    Pack(w.From(channels.begin), every_tap, plan.channels, channels.size(), weights, taps);
    PackedStrip strip(plan, source, channels);
    for (int64_t s = strips.begin; s < strips.end; ++s) {
      strip.MoveTo(s);
      const int64_t most = EvenPiece(strip.columns(), kChains);
      for (int64_t v = 0; v < vectors; ++v) {
        ForEachPiece({0, strip.columns()}, most, [&](Range piece) {
          WithConstant<kChains>(piece.size(), [&](auto count) {
            SumTaps<count>(strip.Plane(v) + piece.begin * kLanes, strip.terms(), weights + v * taps,
                           results + piece.begin * stride + v * kLanes, stride);
          });
        });
      }
      for (int64_t i = 0; i < strip.columns(); ++i) {
        const int64_t offset = (strip.target() + i * step) * plan.channels + channels.begin;
        target.Write(offset, channels.size(), results + i * stride);
      }
    }
  });
}

}  // namespace

void DepthwiseConv(const Workers& workers, const Windows& windows, Floats x, Floats w, Floats out) {
  if (windows.batch * windows.ResultPixels() * windows.channels == 0) return;
  Correlate(workers, StripPlan(workers, windows, Forwards(windows)), x, w, out);
}

void DepthwiseInputGradient(const Workers& workers, const Windows& windows, Floats d_out, Floats w,
                            Floats d_x) {
  if (windows.batch * windows.channels == 0) return;
  const auto phases = [&](int a) { return std::min(windows.axes[a].stride, windows.axes[a].in); };
  for (int64_t d = 0; d < phases(0); ++d) {
    for (int64_t h = 0; h < phases(1); ++h) {
      for (int64_t i = 0; i < phases(2); ++i) {
        Walks walks{Backwards(windows, 0, d), Backwards(windows, 1, h), Backwards(windows, 2, i)};
        Correlate(workers, StripPlan(workers, windows, std::move(walks)), d_out, w, d_x);
      }
    }
  }
}

void DepthwiseWeightGradient(const Workers& workers, const Windows& windows, Floats x, Floats d_out,
                             float* d_w) {
  std::fill_n(d_w, windows.Taps() * windows.channels, 0.0F);
  if (windows.batch * windows.ResultPixels() * windows.channels == 0) return;
  const StripPlan plan(workers, windows, Forwards(windows));
  const int64_t tasks = plan.blocks * plan.shares, each = plan.taps * plan.block;
  const int64_t taps = plan.taps * kLanes, plane = PaddedStride(plan.columns * kLanes);
  Scratch<float> partial;  // [tasks, vectors, taps, lanes]
  partial.ReserveZeros(tasks * each);
  workers.Run(plan.threads, tasks, [&](int64_t task) {
    const Range channels = plan.ChannelsOf(task), strips = plan.StripsOf(task);
    const int64_t vectors = CeilDiv(channels.size(), kLanes);
    thread_local Scratch<float> scratch;
    float *cotangents = scratch.Reserve(vectors * plane), *totals = partial.data() + task * each;
    LongSums sums(totals, each);
    PackedStrip strip(plan, x, channels);
    for (int64_t s = strips.begin; s < strips.end; ++s) {
      sums.Step();
      strip.MoveTo(s);
      const int64_t columns = strip.columns(), terms = static_cast<int64_t>(strip.terms().size());
      Pack(d_out.From(strip.target() * plan.channels + channels.begin), {columns, 0, 1, columns},
           plan.channels, channels.size(), cotangents, plane);
      const int64_t most = EvenPiece(terms, kChains);
      for (int64_t v = 0; v < vectors; ++v) {
        ForEachPiece({0, terms}, most, [&](Range piece) {
          WithConstant<kChains>(piece.size(), [&](auto count) {
            SumColumns<count>(strip.Plane(v), strip.terms().data() + piece.begin,
                              cotangents + v * plane, columns, totals + v * taps);
          });
        });
      }
    }
    sums.Finish();
  });
  for (int64_t task = 0; task < tasks; ++task) {
    const Range channels = plan.ChannelsOf(task);
    const float* from = partial.data() + task * each;
    for (int64_t c = channels.begin; c < channels.end; c += kLanes) {
      for (int64_t tap = 0; tap < plan.taps; ++tap, from += kLanes) {
        float* total = d_w + tap * plan.channels + c;
        StoreFirst(total, LoadFirst(total, channels.end - c) + Load(from), channels.end - c);
      }
    }
  }
}

}  // namespace portakern
