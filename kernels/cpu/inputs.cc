#include "inputs.h"

#include "pages.h"

namespace portakern {
namespace {

void ReadPadded(Matrix x, int64_t row, int64_t depth, float* to) {
  x.floats.Read(row * x.stride, depth, to);
  std::fill(to + depth, to + RoundUp(depth, kRowBlock), 0.0F);
}

// Reads up to kLanes rows of a transposed matrix, and writes kLanes padded ones.
template <class Form, class T>
void ReadTransposed(Rows<const T> from, Range rows, int64_t depth, Rows<float> to) {
  for (int64_t word = 0; word * Form::kDepth < RoundUp(depth, kRowBlock); word += kLanes) {
    F32 square[kLanes] = {};
    for (int64_t i = 0, k = word * Form::kDepth; i < kLanes && k < depth; ++i, k += Form::kDepth) {
      square[i] = Form::Across(from[k] + rows.begin, from.stride, depth - k, rows.size());
    }
    Transpose(square);
    PK_UNROLL for (int i = 0; i < kLanes; ++i) Store(to[rows.begin + i] + word, square[i]);
  }
}

void ReadFloats(Matrix x, Range rows, int64_t depth, Rows<float> to) {
  if (x.transposed) {
    return x.floats.Visit([&](const auto* data) {
      using Stored = Rows<std::remove_pointer_t<decltype(data)>>;
      ReadTransposed<Singles>(Stored{data, x.stride}, rows, depth, to);
    });
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) ReadPadded(x, row, depth, to[row]);
}

void ReadPairs(Matrix x, Range rows, int64_t depth, Rows<float> to) {
  const Rows<const BFloat16> from{static_cast<const BFloat16*>(x.floats.data), x.stride};
  if (x.transposed) return ReadTransposed<Pairs>(from, rows, depth, to);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t k = 0; k < depth; k += 2 * kLanes) {
      Store(to[row] + k / 2, Pairs::Along(from[row] + k, depth - k));
    }
  }
}

// Compares bit patterns, so that a NaN wins and then reaches the result through the scale.
float LargestMagnitude(const float* values, int64_t count) {
  I32 largest = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = Max(largest, BitCast<I32>(Abs(Load(values + i))));
  }
  return BitCast<float>(MaxLane(largest));
}

// Writes the row's blocks `stride` apart, and its spans' sums if `sums` is not null.
void QuantizeRow(const float* row, const Weight& weight, Int8Block* to, int64_t stride,
                 float* sums) {
  int32_t bias = 0;
  WithDecoder(weight.format, [&](auto codes) {
    bias = ByteDot<decltype(codes)::kBits>::kKeepsBias ? codes.kBias : 0;
  });
  const int64_t span_blocks = SpanOf(weight) / kRowBlock;
  ForEachPiece({0, weight.Blocks()}, weight.group_size / kRowBlock, [&](Range group) {
    const float largest = LargestMagnitude(row + group.begin * kRowBlock, group.size() * kRowBlock);
    const float divisor = largest == 0 ? 1 : largest;
    ForEachPiece(group, span_blocks, [&](Range span) {
      U32 sum = {};  // unsigned, because a NaN's codes are arbitrary and may overflow
      for (int64_t block = span.begin; block < span.end; ++block) {
        PK_UNROLL for (int64_t i = 0; i < kRowBlock; i += kLanes) {
          const I32 codes = RoundToInt(Load(row + block * kRowBlock + i) / divisor * 127.0F);
          StoreBytes(to[block * stride].codes + i, codes);
          sum += BitCast<U32>(codes);
        }
      }
      const uint32_t total = SumLanes(sum);
      to[span.begin * stride].scale = largest / 127;
      to[span.begin * stride].start = BitCast<int32_t>(total * uint32_t(-bias));
      if (sums) *sums++ = float(BitCast<int32_t>(total)) * (largest / 127);
    });
  });
}

void SumSpans(const float* row, const Weight& weight, float* sums) {
  ForEachPiece({0, weight.Blocks() * kRowBlock}, SpanOf(weight), [&](Range span) {
    F32 sum = {};
    for (int64_t i = span.begin; i < span.end; i += kLanes) sum += Load(row + i);
    *sums++ = SumLanes(sum);
  });
}

}  // namespace

Rounding LevelRoundingOf(int64_t rows, const Weight& weight, bool as_int8) {
  // From here on, laying a weight out costs less than it saves. It sums in another order.
  constexpr int64_t kManyRows = 256, kLongGroup = 128;
  if (!as_int8) return weight.rounding;
  const Rounding rounding{weight.Groups() > 1 ? weight.group_size
                                              : RoundUp(weight.rows + 1, kLevelPiece)};
  const bool gains = rows >= kManyRows && rounding.group >= kLongGroup;
  const bool may = !weight.HasShifts() && !weight.batch_invariant && rounding.FitsPieces();
  return gains && may && Levels::kTakesCodes ? rounding : Rounding{};
}

void Inputs::PrepareLevels(const Workers& workers, Matrix x, int64_t rows, int64_t depth) {
  const int64_t terms = rounding_.Terms(depth), span = rounding_.Span();
  const int64_t stride = PaddedStride(terms / Levels::kDepth), height = RoundUp(rows, kLanes);
  const int64_t size = (stride + CeilDiv(terms, span)) * height;
  const Rows<float> copy{copy_.Reserve(size), stride};
  PreferHugePages(copy.data, size * sizeof(float));
  values_ = copy;
  scales_ = {copy[height], height};
  const int64_t threads = workers.ThreadsFor(double(rows * depth));
  workers.RunNeighbours(threads, CeilDiv(rows, kLinesAtOnce), [&](int64_t index) {
    ForEachPiece({0, depth}, rounding_.Segment(), [&](Range segment) {
      const int64_t count = rounding_.Terms(segment.size());
      const auto write = [&](int64_t row, Rows<const float> words, Rows<const float> scales) {
        TransposeBlock(words, copy.From(row, segment.begin / Levels::kDepth),
                       count / Levels::kDepth, kLanes);
        for (int64_t i = 0; i * span < count; ++i) {
          Store(scales_[segment.begin / span + i] + row, Load(scales[i]));
        }
      };
      RoundLines(x, Range{0, rows}.Piece(index, kLinesAtOnce), segment, rounding_, Levels::kBias,
                 write);
    });
  });
}

void Inputs::Prepare(const Workers& workers, Matrix x, int64_t rows, const Weight& weight,
                     bool as_int8) {
  const int64_t depth = weight.rows;
  rounding_ = LevelRoundingOf(rows, weight, as_int8);
  as_int8_ = as_int8 && !rounding_;
  blocks_ = CeilDiv(depth, kRowBlock);
  are_pairs_ = MultipliesPairs(x.floats.type, rows, weight);
  if (rounding_) return PrepareLevels(workers, x, rows, depth);
  const int64_t stride = PaddedStride(blocks_ * kRowBlock / (are_pairs_ ? Pairs::kDepth : 1));
  const int64_t threads = workers.ThreadsFor(double(rows * depth) / 2);
  const auto for_each_piece = [&](int64_t step, auto task) {
    workers.Run(threads, CeilDiv(rows, step),
                [&](int64_t i) { task(Range{0, rows}.Piece(i, step)); });
  };

  const bool summed = weight.HasShifts() && !weight.transposed;
  if (summed) {
    const int64_t spans = CeilDiv(blocks_ * kRowBlock, SpanOf(weight));
    sums_ = {sum_scratch_.Reserve(rows * spans), spans};
  }
  if (as_int8) {
    int8_.Reserve(rows * blocks_);
    for_each_piece(kPanelRows, [&](Range panel) {
      thread_local Scratch<float> scratch;
      float* values = scratch.Reserve(stride);
      for (int64_t row = 0; row < panel.size(); ++row) {
        ReadPadded(x, panel.begin + row, depth, values);
        QuantizeRow(values, weight, int8_.data() + panel.begin * blocks_ + row, panel.size(),
                    summed ? sums_[panel.begin + row] : nullptr);
      }
    });
    return;
  }
  const bool rows_share_cache_sets = rows > 1 && rows <= kFewRows && x.stride % 256 == 0;
  if (AreReadInPlace(x, weight) && !rows_share_cache_sets) {
    values_ = {static_cast<const float*>(x.floats.data), x.stride};
  } else {
    const Rows<float> copy{copy_.Reserve(RoundUp(rows, kLanes) * stride), stride};
    values_ = copy;
    const auto read = are_pairs_ ? ReadPairs : ReadFloats;
    for_each_piece(kLanes, [&](Range piece) { read(x, piece, depth, copy); });
  }
  for (int64_t row = 0; summed && row < rows; ++row) SumSpans(values_[row], weight, sums_[row]);
}

}  // namespace portakern
