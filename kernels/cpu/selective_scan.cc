// Lanes run along the channels, so b and c are scalars. A *column* is one vector of channels, and
// its state is `size` vectors. The backward pass keeps the state at the start of each chunk of
// tokens, and computes the chunk's other states again.

#include "scans.h"
#include "simd_math.h"

namespace portakern {
namespace {

constexpr int64_t kStripChannels = 64, kColumns = kStripChannels / kLanes;
// A column's states and decays for this many tokens stay in L1, at the usual size of 16.
constexpr int64_t kChunk = 128 / kLanes;
constexpr double kCyclesPerVector = 8;

// A chunk of a strip of a [batch, tokens, channels] array.
using Tile = F32[kChunk][kColumns];

// Some channels of one sequence.
struct SelectiveStrip {
  const SelectiveScan& scan;
  int64_t sequence;
  Range channels;

  int64_t Columns() const { return CeilDiv(channels.size(), kLanes); }
  int64_t Length() const { return std::clamp<int64_t>(scan.lengths[sequence], 0, scan.tokens); }
  int64_t Token(int64_t t) const { return sequence * scan.tokens + t; }
  int64_t Row(int64_t t) const { return Token(t) * scan.channels + channels.begin; }
  int64_t State() const { return sequence * scan.channels * scan.size; }

  // The rows lie too far apart for the processor to foresee those that are `ahead`.
  void Read(Floats from, Range chunk, int64_t ahead, Tile& to) const {
    const int64_t bytes = from.ElementBytes();
    for (int64_t t = chunk.begin; t < chunk.end; ++t) {
      from.Read(Row(t), channels.size(), reinterpret_cast<float*>(to[t - chunk.begin]));
      for (int64_t byte = 0; byte < channels.size() * bytes; byte += kCacheLine) {
        Prefetch(from.data, Row(t + ahead) * bytes + byte);
      }
    }
  }

  void Write(const Tile& from, Range chunk, Floats to) const {
    for (int64_t t = chunk.begin; t < chunk.end; ++t) {
      to.Write(Row(t), channels.size(), reinterpret_cast<const float*>(from[t - chunk.begin]));
    }
  }

  void ZeroPadding(Floats to) const {
    const float zeros[kStripChannels] = {};
    for (int64_t t = Length(); t < scan.tokens; ++t) to.Write(Row(t), channels.size(), zeros);
  }

  // Calls function(vector, offset, rows, count) on square blocks of a [channels, size] array.
  template <class Function>
  void ForEachBlock(Function function) const {
    ForEachPiece(channels, kLanes, [&](Range rows) {
      ForEachPiece({0, scan.size}, kLanes, [&](Range ns) {
        const int64_t column = (rows.begin - channels.begin) / kLanes;
        function(column * scan.size + ns.begin, rows.begin * scan.size + ns.begin, rows.size(),
                 ns.size());
      });
    });
  }

  // From [channels, size] to `size` vectors for each column.
  void ReadColumns(const float* from, F32* to) const {
    ForEachBlock([&](int64_t vector, int64_t offset, int64_t rows, int64_t count) {
      F32 block[kLanes] = {};
      for (int64_t i = 0; i < rows; ++i) block[i] = LoadFirst(from + offset + i * scan.size, count);
      Transpose(block);
      std::copy_n(block, count, to + vector);
    });
  }

  void WriteColumns(const F32* from, float* to) const {
    ForEachBlock([&](int64_t vector, int64_t offset, int64_t rows, int64_t count) {
      F32 block[kLanes] = {};
      std::copy_n(from + vector, count, block);
      Transpose(block);
      for (int64_t i = 0; i < rows; ++i) StoreFirst(to + offset + i * scan.size, block[i], count);
    });
  }
};

PK_INLINE F32 Decay(F32 exponent) { return exponent >= 88.0F ? Splat(kInfinity) : Exp(exponent); }

// One token of one column. It calls see(n, decay, h) with each new element of the state.
template <class See>
PK_INLINE void Advance(int64_t size, F32 x, F32 step, const F32* a, const float* b,
                       const F32* before, See see) {
  const F32 input = step * x;
  for (int64_t n = 0; n < size; ++n) {
    const F32 decay = Decay(step * a[n]);
    see(n, decay, MultiplyAdd(decay, before[n], input * b[n]));
  }
}

// Takes the strip's `state` through the tokens. It calls done(chunk, results) after each chunk.
template <class Done>
void RunStrip(const SelectiveStrip& strip, Range tokens, const F32* a, F32* state, Done done) {
  const SelectiveArrays& arrays = strip.scan.arrays;
  const int64_t size = strip.scan.size;
  ForEachPiece(tokens, kChunk, [&](Range chunk) {
    Tile x, step, y;
    strip.Read(arrays.x, chunk, kChunk, x);
    strip.Read(arrays.step, chunk, kChunk, step);
    for (int64_t t = 0; t < chunk.size(); ++t) {
      const int64_t token = strip.Token(chunk.begin + t) * size;
      const float *b = arrays.b + token, *c = arrays.c + token;
      for (int64_t v = 0; v < strip.Columns(); ++v) {
        F32 *h = state + v * size, sum = {};
        Advance(size, x[t][v], step[t][v], a + v * size, b, h, [&](int64_t n, F32, F32 next) {
          h[n] = next;
          sum = MultiplyAdd(next, Splat(c[n]), sum);
        });
        y[t][v] = sum;
      }
    }
    done(chunk, y);
  });
}

// Adds the sum of the lanes of each vector to a float.
void AddLanes(const F32* vectors, int64_t count, float* to) {
  ForEachPiece({0, count}, kLanes, [&](Range piece) {
    F32 block[kLanes] = {};
    std::copy_n(vectors + piece.begin, piece.size(), block);
    const F32 sums = LoadFirst(to + piece.begin, piece.size()) + SumEach(block);
    StoreFirst(to + piece.begin, sums, piece.size());
  });
}

// It adds to `d_b` and `d_c`, which are [tokens, size].
void StripBackward(const SelectiveStrip& strip, Floats d_out, const float* d_last_state,
                   const SelectiveArrays& gradients, float* d_b, float* d_c) {
  const SelectiveArrays& arrays = strip.scan.arrays;
  const int64_t size = strip.scan.size, whole = kColumns * size, each = kChunk * size;
  const Range tokens{0, strip.Length()};
  const int64_t chunks = CeilDiv(tokens.end, kChunk);
  thread_local Scratch<F32> scratch, starts_scratch;
  F32* a = scratch.ReserveZeros(4 * whole + 4 * each + 2 * size);
  F32 *state = a + whole, *d_state = state + whole, *d_a = d_state + whole;
  F32 *b_sums = d_a + whole, *c_sums = b_sums + each, *decays = c_sums + each;
  F32 *a_sums = decays + each, *states = a_sums + size;
  F32* starts = starts_scratch.Reserve(std::max<int64_t>(chunks, 1) * whole);

  strip.ReadColumns(arrays.a, a);
  strip.ReadColumns(arrays.state + strip.State(), state);
  strip.ReadColumns(d_last_state + strip.State(), d_state);
  std::copy_n(state, whole, starts);
  RunStrip(strip, {0, (chunks - 1) * kChunk}, a, state, [&](Range chunk, const Tile&) {
    std::copy_n(state, whole, starts + chunk.end / kChunk * whole);
  });

  for (int64_t index = chunks - 1; index >= 0; --index) {
    const Range chunk = tokens.Piece(index, kChunk);
    const int64_t first = strip.Token(chunk.begin) * size;
    const float *b = arrays.b + first, *c = arrays.c + first;
    Tile x, step, d_y, d_x, d_step;
    strip.Read(arrays.x, chunk, -kChunk, x);
    strip.Read(arrays.step, chunk, -kChunk, step);
    strip.Read(d_out, chunk, -kChunk, d_y);
    std::fill_n(b_sums, 2 * each, F32{});
    for (int64_t v = 0; v < strip.Columns(); ++v) {
      const F32* own_a = a + v * size;
      F32* d_h = d_state + v * size;
      std::copy_n(starts + index * whole + v * size, size, states);
      for (int64_t t = 0; t < chunk.size(); ++t) {
        const int64_t row = t * size;
        const F32 given = d_y[t][v];
        const auto keep = [&](int64_t n, F32 decay, F32 next) {
          decays[row + n] = decay;
          states[row + size + n] = next;
          c_sums[row + n] += given * next;
        };
        Advance(size, x[t][v], step[t][v], own_a, b + row, states + row, keep);
      }
      // A chunk is summed apart, since one long float32 sum would drift.
      std::fill_n(a_sums, size, F32{});
      for (int64_t t = chunk.size() - 1; t >= 0; --t) {
        const int64_t row = t * size;
        const F32 given = d_y[t][v], own_step = step[t][v], input = own_step * x[t][v];
        F32 d_input = {}, through_decay = {};
        for (int64_t n = 0; n < size; ++n) {
          const F32 total = d_h[n] + given * c[row + n], earlier = total * decays[row + n];
          const F32 d_exponent = earlier * states[row + n];
          d_h[n] = earlier;
          b_sums[row + n] += total * input;
          d_input += total * b[row + n];
          through_decay += d_exponent * own_a[n];
          a_sums[n] += d_exponent * own_step;
        }
        d_x[t][v] = d_input * own_step;
        d_step[t][v] = d_input * x[t][v] + through_decay;
      }
      for (int64_t n = 0; n < size; ++n) d_a[v * size + n] += a_sums[n];
    }
    strip.Write(d_x, chunk, gradients.x);
    strip.Write(d_step, chunk, gradients.step);
    AddLanes(b_sums, chunk.size() * size, d_b + chunk.begin * size);
    AddLanes(c_sums, chunk.size() * size, d_c + chunk.begin * size);
  }
  strip.ZeroPadding(gradients.x);
  strip.ZeroPadding(gradients.step);
  strip.WriteColumns(d_a, gradients.a + strip.State());
  strip.WriteColumns(d_state, gradients.state + strip.State());
}

int64_t ThreadsFor(const Workers& workers, const SelectiveScan& scan, double passes) {
  const double vectors = double(scan.batch) * double(scan.channels) * double(scan.size) / kLanes;
  return workers.ThreadsFor(vectors * double(scan.tokens + 1) * passes * kCyclesPerVector);
}

}  // namespace

void RunSelectiveScan(const Workers& workers, const SelectiveScan& scan, Floats out,
                      float* last_state) {
  const int64_t strips = CeilDiv(scan.channels, kStripChannels);
  workers.Run(ThreadsFor(workers, scan, 1), scan.batch * strips, [&](int64_t i) {
    const SelectiveStrip strip{scan, i / strips,
                               Range{0, scan.channels}.Piece(i % strips, kStripChannels)};
    thread_local Scratch<F32> scratch;
    F32 *a = scratch.Reserve(2 * kColumns * scan.size), *state = a + kColumns * scan.size;
    strip.ReadColumns(scan.arrays.a, a);
    strip.ReadColumns(scan.arrays.state + strip.State(), state);
    RunStrip(strip, {0, strip.Length()}, a, state,
             [&](Range chunk, const Tile& y) { strip.Write(y, chunk, out); });
    strip.ZeroPadding(out);
    strip.WriteColumns(state, last_state + strip.State());
  });
}

void SelectiveScanBackward(const Workers& workers, const SelectiveScan& scan, Floats d_out,
                           const float* d_last_state, int64_t parts,
                           const SelectiveArrays& gradients) {
  const int64_t strips = CeilDiv(scan.channels, kStripChannels), each = scan.tokens * scan.size;
  workers.Run(ThreadsFor(workers, scan, 3), scan.batch * parts, [&](int64_t i) {
    float *d_b = gradients.b + i * each, *d_c = gradients.c + i * each;
    std::fill_n(d_b, each, 0.0F);
    std::fill_n(d_c, each, 0.0F);
    for (int64_t s = i % parts; s < strips; s += parts) {
      const SelectiveStrip strip{scan, i / parts, Range{0, scan.channels}.Piece(s, kStripChannels)};
      StripBackward(strip, d_out, d_last_state, gradients, d_b, d_c);
    }
  });
}

}  // namespace portakern
