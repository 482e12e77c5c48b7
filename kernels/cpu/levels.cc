// A lane holds a line, so that neither the rotation nor the largest magnitude needs a shuffle.

#include "levels.h"

namespace portakern {
namespace {

// Below this, the inverse of a scale would overflow.
constexpr float kLeastPeak = 0x1p-119F;

template <class T>
void ReadAcross(Rows<const T> from, int64_t depth, int64_t lines, Rows<float> to) {
  constexpr int64_t kLead = 16;
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t n = 0; n < lines; n += kLanes) {
      Prefetch(from[k] + n, kLead * from.stride * int64_t{sizeof(T)});
      Store(to[n / kLanes] + k * kLanes, LoadFirst(from[k] + n, lines - n));
    }
  }
}

template <class T>
void ReadAlong(Rows<const T> from, int64_t depth, int64_t lines, float* to) {
  for (int64_t k = 0; k < depth; k += kLanes) {
    F32 square[kLanes];
    PK_UNROLL for (int64_t i = 0; i < kLanes; ++i) {
      const T* values = from[std::min(i, lines - 1)] + k;
      Prefetch(values, kLanes * from.stride * int64_t{sizeof(T)});
      square[i] = LoadFirst(values, depth - k);
    }
    Transpose(square);
    PK_UNROLL for (int i = 0; i < kLanes; ++i) Store(to + (k + i) * kLanes, square[i]);
  }
}

// The Hadamard transform of eight rows, `step` apart, times `factor`.
PK_INLINE void Butterflies(float* values, int64_t step, float factor) {
  F32 rows[8];
  PK_UNROLL for (int i = 0; i < 8; ++i) rows[i] = Load(values + i * step * kLanes) * factor;
  PK_UNROLL for (int stage = 0; stage < 3; ++stage) {
    PK_UNROLL for (int i = 0; i < 8; ++i) {
      const int other = i | 1 << stage;
      if (other == i) continue;
      const F32 sum = rows[i] + rows[other];
      rows[other] = rows[i] - rows[other];
      rows[i] = sum;
    }
  }
  PK_UNROLL for (int i = 0; i < 8; ++i) Store(values + i * step * kLanes, rows[i]);
}

void Rotate(Rows<float> values, int64_t terms) {
  static_assert(kRotationBlock == 64);
  for (int64_t k = 0; k < terms; k += kRotationBlock) {
    for (int64_t i = 0; i < 8; ++i) Butterflies(values[k + 8 * i], 1, 0.125F);
    for (int64_t i = 0; i < 8; ++i) Butterflies(values[k + i], 8, 1.0F);
  }
}

// Compares bit patterns, so that a NaN wins.
F32 Peaks(Rows<const float> values, Range group) {
  I32 peaks = BitCast<I32>(Splat(kLeastPeak));
  for (int64_t k = group.begin; k < group.end; ++k) {
    peaks = Max(peaks, BitCast<I32>(Abs(Load(values[k]))));
  }
  return BitCast<F32>(peaks);
}

// The words take the place of the first values.
void RoundVector(Rows<float> values, int64_t depth, Rounding rounding, bool are_levels,
                 uint32_t bias, Rows<float> scales) {
  const int64_t terms = rounding.Terms(depth), span = rounding.Span();
  std::fill(values[depth], values[terms], 0.0F);
  if (rounding.rotates) Rotate(values, terms);
  ForEachPiece({0, terms}, rounding.group, [&](Range group) {
    const F32 peaks = are_levels ? Splat(127.0F) : Peaks(values, group), factor = 127.0F / peaks;
    for (int64_t k = group.begin; k < group.end; k += span) {
      Store(scales[k / span], peaks < kInfinity ? peaks / 127.0F : Splat(kNan));
    }
    for (int64_t k = group.begin; k < group.end; k += Levels::kDepth) {
      // The bound keeps the product from being fused with the rounding, which would move ties.
      const U32 word = Levels::Word(
          [&](int i) { return RoundToInt(Min(Load(values[k + i]) * factor, Splat(127.0F))); });
      Write(values[k / Levels::kDepth], word ^ bias * 0x01010101U);
    }
  });
}

}  // namespace

void RoundLines(Matrix from, Range lines, Range segment, Rounding rounding, uint32_t bias,
                const LevelWriter& write) {
  const int64_t depth = segment.size(), room = PaddedStride(RoundUp(depth, 64) * kLanes);
  const int64_t together = from.transposed ? kLinesAtOnce : kLanes;
  const int64_t spans = CeilDiv(rounding.Terms(depth), rounding.Span());
  const bool are_levels = from.floats.type == FloatType::kLevels;
  thread_local Scratch<float> scratch;
  const Rows<float> vectors{scratch.Reserve(together / kLanes * room + spans * kLanes), room};
  const Rows<float> scales{vectors[together / kLanes], kLanes};
  ForEachPiece(lines, together, [&](Range some) {
    const auto read = [&](const auto* data) {
      const Rows<std::remove_pointer_t<decltype(data)>> stored{data, from.stride};
      if (from.transposed) {
        ReadAcross(stored.From(segment.begin, some.begin), depth, some.size(), vectors);
      } else {
        ReadAlong(stored.From(some.begin, segment.begin), depth, some.size(), vectors[0]);
      }
    };
    are_levels ? read(static_cast<const int8_t*>(from.floats.data)) : from.floats.Visit(read);
    for (int64_t n = 0; n < some.size(); n += kLanes) {
      const Rows<float> values{vectors[n / kLanes], kLanes};
      RoundVector(values, depth, rounding, are_levels, bias, scales);
      write(some.begin + n, values, scales);
    }
  });
}

}  // namespace portakern
