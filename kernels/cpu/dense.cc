#include "dense.h"

#include "long_sums.h"
#include "pages.h"

namespace portakern {
namespace {

// A panel of kDensePiece rows by this many columns takes a quarter of an L2 cache of 512 KiB.
constexpr int64_t kStreamedColumns = 128;
constexpr int64_t kBlockRows = int64_t{24} * kGemmRows;
// The part of a weight's gradient that one task sums, and the rows that it adds at a time.
constexpr int64_t kSlabDepth = int64_t{48} * kGemmRows, kSlabColumns = 256, kSummedRows = 128;
constexpr int64_t kAddedAtOnce = 4096;

// The step that cuts `size` into equal pieces of at most `most`, a multiple of `unit`.
int64_t EvenStep(int64_t size, int64_t most, int64_t unit) {
  return size ? RoundUp(CeilDiv(size, CeilDiv(size, most)), unit) : unit;
}

template <int kRows, int kVectors>
[[gnu::noinline]] void MultiplyTile(LeftOperand left, const float* strip, int64_t depth,
                                    Rows<float> out, Into into) {
  GemmSums<Singles, kRows, kVectors> sums;
  PK_UNROLL for (int r = 0; r < kRows; ++r) Prefetch(out[r], 0);
  const float* inputs = left.data;
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
    sums.Add(inputs, left.row_stride, strip);
    inputs += left.depth_stride;
    strip += kGemmColumns;
  }
  sums.Leave(out, into);
}

}  // namespace

void Strips::Reserve(int64_t depth, int64_t columns) {
  depth_ = depth;
  const int64_t size = depth * RoundUp(columns, kGemmColumns);
  PreferHugePages(scratch_.Reserve(size), size * sizeof(float));
}

void Strips::Fill(LeftOperand from, Range depth, Range columns) {
  const auto load = [](const float* data, int64_t count) {
    return count >= kLanes ? Load(data) : LoadFirst(data, count);
  };
  const auto to = [&](int64_t k, int64_t n) {
    return At(depth.begin + k, n - n % kGemmColumns) + n % kGemmColumns;
  };
  if (from.depth_stride == 1) {
    for (int64_t k = 0; k < depth.size(); ++k) {
      PrefetchRow(from.data + k * from.row_stride + columns.begin, from.row_stride, columns.size());
      for (int64_t n = columns.begin; n < columns.end; n += kLanes) {
        Store(to(k, n), load(from.data + k * from.row_stride + n, columns.end - n));
      }
    }
    return;
  }
  for (int64_t n = columns.begin; n < columns.end; n += kLanes) {
    for (int64_t k = 0; k < depth.size(); k += kLanes) {
      F32 square[kLanes] = {};
      for (int64_t i = 0; i < std::min(kLanes, columns.end - n); ++i) {
        square[i] = load(from.data + (n + i) * from.depth_stride + k, depth.size() - k);
      }
      Transpose(square);
      for (int64_t i = 0; i < std::min(kLanes, depth.size() - k); ++i) {
        Store(to(k + i, n), square[i]);
      }
    }
  }
}

void Strips::Pack(const Workers& workers, LeftOperand from, int64_t depth, int64_t columns) {
  Reserve(depth, columns);
  workers.Run(
      workers.ThreadsFor(double(depth * columns)), CeilDiv(columns, kStreamedColumns),
      [&](int64_t i) { Fill(from, {0, depth}, Range{0, columns}.Piece(i, kStreamedColumns)); });
}

// A tile of rows stays in L1 while a panel of strips streams past it from L2.
void Strips::Multiply(LeftOperand left, int64_t rows, Range depth, Range columns, Rows<float> out,
                      Into into) const {
  ForEachPiece(depth, EvenStep(depth.size(), kDensePiece, 1), [&](Range down) {
    const float* inputs = left.data + (down.begin - depth.begin) * left.depth_stride;
    ForEachPiece(columns, kStreamedColumns, [&](Range panel) {
      const bool is_cold = panel.begin == columns.begin && left.depth_stride == 1;
      ForEachPiece({0, rows}, kGemmRows, [&](Range tile) {
        Range next = Range{tile.end, is_cold ? rows : 0}.Piece(0, kGemmRows);
        WithConstant<kGemmRows>(tile.size(), [&](auto height) {
          ForEachPiece(panel, kGemmColumns, [&](Range strip) {
            if (!next.empty()) PrefetchRow(inputs + next.begin++ * left.row_stride, 0, down.size());
            WithConstant<kGemmVectors>(CeilDiv(strip.size(), kLanes), [&](auto vectors) {
              MultiplyTile<decltype(height)::value, vectors>(
                  {inputs + tile.begin * left.row_stride, left.row_stride, left.depth_stride},
                  At(down.begin, strip.begin), down.size(),
                  out.From(tile.begin, strip.begin - columns.begin),
                  down.begin == depth.begin ? into : Into::kAdd);
            });
          });
        });
      });
    });
  });
}

void ForEachBlock(const Workers& workers, int64_t rows, int64_t weights,
                  const std::function<void(Range)>& task) {
  if (rows == 0) return;
  const int64_t threads = workers.ThreadsFor(double(rows) * double(weights) / 16);
  const int64_t blocks = RoundUp(CeilDiv(rows, kBlockRows), threads);
  const int64_t step = RoundUp(CeilDiv(rows, blocks), kGemmRows);
  workers.RunNeighbours(threads, CeilDiv(rows, step),
                        [&](int64_t i) { task(Range{0, rows}.Piece(i, step)); });
}

void SumBySlabs(const Workers& workers, int64_t rows, Slabs slabs, float* out, const SlabSum& sum) {
  const int64_t depth = slabs.depth, columns = slabs.columns, size = slabs.planes * depth * columns;
  if (rows == 0 || size == 0) return void(std::fill_n(out, size, 0.0F));
  const int64_t threads = workers.ThreadsFor(double(rows) * double(size) / 16);
  const int64_t height = EvenStep(depth, slabs.most_depth, kLanes), down = CeilDiv(depth, height);
  const int64_t width = EvenStep(columns, slabs.most_columns, kGemmColumns);
  const int64_t count = down * CeilDiv(columns, width);
  // Where the slabs are too few for the threads, the rows are cut too, and their sums added after.
  const int64_t wanted = threads == 1 ? 1 : CeilDiv(4 * threads, count);
  const int64_t length = CeilDiv(rows, std::min(wanted, CeilDiv(rows, kSummedRows)));
  const int64_t runs = CeilDiv(rows, length);
  Scratch<float> later_runs;
  later_runs.Reserve((runs - 1) * size);
  const auto sums_of = [&](int64_t run) {
    return run ? later_runs.data() + (run - 1) * size : out;
  };
  workers.Run(threads, runs * count, [&](int64_t index) {
    const Range inputs = Range{0, depth}.Piece(index % count % down, height);
    const Range outputs = Range{0, columns}.Piece(index % count / down, width);
    sum(Range{0, rows}.Piece(index / count, length), inputs, outputs,
        sums_of(index / count) + inputs.begin * columns + outputs.begin);
  });
  if (runs == 1) return;
  workers.Run(threads, CeilDiv(size, kAddedAtOnce), [&](int64_t index) {
    const Range part = Range{0, size}.Piece(index, kAddedAtOnce);
    float* total = out + part.begin;
    for (int64_t run = 1; run < runs; ++run) {
      const float* more = sums_of(run) + part.begin;
      MapRow(total, part.size(), [=](auto load) { return load(total) + load(more); });
    }
  });
}

void WeightGradient(const Workers& workers, const BlockReader& x, const float* d_out, int64_t rows,
                    int64_t depth, int64_t columns, float* out) {
  const Slabs slabs{depth, columns, kSlabDepth, kSlabColumns};
  SumBySlabs(workers, rows, slabs, out, [&](Range run, Range inputs, Range outputs, float* to) {
    thread_local Scratch<float> left_scratch, sum_scratch;
    thread_local Strips right;
    const Rows<float> left = ReserveRows(left_scratch, kSummedRows, inputs.size());
    const Rows<float> sums = ReserveRows(sum_scratch, inputs.size(), outputs.size());
    std::fill_n(sums.data, inputs.size() * sums.stride, 0.0F);
    LongSums long_sums(sums.data, inputs.size() * sums.stride);
    right.Reserve(kSummedRows, outputs.size());
    ForEachPiece(run, EvenStep(run.size(), kSummedRows, 1), [&](Range block) {
      const Range summed{0, block.size()}, across{0, outputs.size()};
      long_sums.Step();
      x(block, inputs, left);
      right.Fill({d_out + block.begin * columns + outputs.begin, columns}, summed, across);
      right.Multiply({left.data, 1, left.stride}, inputs.size(), summed, across, sums, Into::kAdd);
    });
    long_sums.Finish();
    for (int64_t k = 0; k < inputs.size(); ++k) {
      std::copy_n(sums[k], outputs.size(), to + k * columns);
    }
  });
}

}  // namespace portakern
