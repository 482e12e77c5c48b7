#include "matmul.h"

#include "long_sums.h"
#include "products.h"

namespace portakern {
namespace {

// Rows go through in batches, which bounds the scratch memory and keeps int8 inputs in the cache.
// Each batch of floats lays the weight out anew, so those are larger.
constexpr int64_t kBatchRows = 264, kFloatBatchRows = 528;
// Rows that are read in place need no scratch, and levels little, so a batch may be as many as L3
// holds.
constexpr int64_t kMostBatchRows = 4 * kFloatBatchRows, kBatchValues = 5 << 20;
constexpr int64_t kRowUnit = 12;  // whole panels and whole Gemm tiles
static_assert(kRowUnit % kPanelRows == 0 && kRowUnit % kGemmRows == 0);

constexpr int64_t kPanelUnit = std::min(2 * kGemmColumns, kColumnUnit);

// By a weight of no more values than this, a batch is not worth sharing, so threads take whole
// ones.
constexpr int64_t kSmallWeight = 32768, kOwnBatchRows = 8 * kRowUnit;

double CyclesFor(int64_t rows, const Weight& weight) {
  // Padding, and clearing and copying the result, are most of a narrow product's work.
  const double products =
      double(rows) * double(weight.rows + kRowBlock) * double(RoundUp(weight.columns, kColumnUnit));
  return weight.Bytes() / 4 + products / 32;
}

int64_t BatchRows(bool as_int8) { return as_int8 ? kBatchRows : kFloatBatchRows; }

int64_t BatchRows(int64_t rows, const Weight& weight, bool as_int8) {
  return BatchRows(as_int8 && !LevelRoundingOf(rows, weight, as_int8));
}

int64_t BatchRows(Matrix x, int64_t rows, const Weight& weight, bool as_int8) {
  const bool are_small = bool(LevelRoundingOf(rows, weight, as_int8));
  if (!are_small && (as_int8 || !Inputs::AreReadInPlace(x, weight))) return BatchRows(as_int8);
  return std::clamp(kBatchValues / (weight.rows + 1), kFloatBatchRows, kMostBatchRows);
}

template <class Function>
void ForEachBatch(int64_t rows, int64_t most, Function function) {
  if (rows == 0) return;
  const int64_t batches = CeilDiv(rows, most);
  ForEachPiece({0, rows}, RoundUp(CeilDiv(rows, batches), kRowUnit), function);
}

// Cuts a batch's result into shares, and calls task(rows, columns) on each, in parallel.
template <class Task>
void ForEachShare(const Workers& workers, int64_t rows, const Weight& weight, bool as_int8,
                  const Task& task) {
  if (weight.columns == 0) return;
  const int64_t threads = workers.ThreadsFor(CyclesFor(rows, weight));
  const bool few = rows <= kFewRows;
  // Several shares a thread even out the load. But a narrow share of a [K, N] float weight reads
  // memory in short runs, which costs more than that gains.
  const bool long_runs = few && !weight.IsQuantized() && !weight.transposed;
  const int64_t wanted = threads == 1 || long_runs ? threads : threads * 4;
  const int64_t widest = long_runs ? 8192 : few ? kColumnUnit : as_int8 ? 256 : kPanelColumns;
  const int64_t shares = RoundUp(std::max(wanted, CeilDiv(weight.columns, widest)), threads);
  // Each share of panels lays out its own columns, so those are cut finely before any rows are.
  const bool in_panels = !few && !as_int8;
  const int64_t unit = in_panels && !weight.tile_width ? kPanelUnit : ColumnUnitOf(weight);
  const int64_t width = RoundUp(CeilDiv(weight.columns, shares), unit);
  const int64_t across = CeilDiv(weight.columns, width);
  const int64_t height =
      RoundUp(CeilDiv(rows, CeilDiv(in_panels ? CeilDiv(wanted, 2) : wanted, across)), kRowUnit);
  const int64_t down = CeilDiv(rows, height);
  workers.RunNeighbours(threads, across * down, [&](int64_t index) {
    task(Range{0, rows}.Piece(index % down, height),
         Range{0, weight.columns}.Piece(index / down, width));
  });
}

bool TakesPanels(const Inputs& inputs, int64_t rows, const Weight& weight) {
  return inputs.LevelRounding() || (!inputs.IsInt8() && !AreFew(rows, weight));
}

Rows<float> Multiply(const Inputs& inputs, Range rows, const Weight& weight, Range columns,
                     Scratch<float>& scratch) {
  const bool few = AreFew(rows.size(), weight);
  const int64_t unit = TakesPanels(inputs, rows.size(), weight) ? kLanes : ColumnUnitOf(weight);
  const int64_t stride = PaddedStride(RoundUp(columns.size(), unit));
  const Rows<float> out{scratch.ReserveZeros(rows.size() * stride), stride};
  LongSums sums(out.data, rows.size() * stride, 1);
  ForEachPiece({0, weight.rows}, kMostDepth, [&](Range depth) {
    sums.Step();
    if (inputs.LevelRounding()) {
      LevelProduct(inputs, rows, weight, depth, columns, out, Into::kAdd);
    } else if (inputs.IsInt8() && rows.size() == 1 && TakesRowProduct(weight, columns)) {
      AddRowProduct(inputs.Panel(rows)[0], weight, depth, columns, out[0]);
    } else if (inputs.IsInt8() || (few && weight.IsQuantized() && !weight.transposed)) {
      AddPackedProduct(inputs, rows, weight, depth, columns, out);
    } else if (few && !weight.IsQuantized() && !inputs.ArePairs()) {
      AddStreamedProduct(inputs.Values().From(rows.begin, 0), rows.size(), weight, depth, columns,
                         out);
    } else {
      PanelProduct(inputs, rows, weight, depth, columns, out, Into::kAdd);
    }
  });
  sums.Finish();
  return out;
}

void MultiplyShare(const Inputs& inputs, Range rows, const Weight& weight, Range columns,
                   Matrix out, Into into) {
  // Whole float32 vectors need no scratch. It is the same for every share, and so are the sums.
  if (TakesPanels(inputs, rows.size(), weight) && out.floats.type == FloatType::kFloat32 &&
      weight.columns % kLanes == 0 && weight.rows > 0 && weight.rows <= kMostDepth) {
    const Rows<float> whole{static_cast<float*>(out.floats.data), out.stride};
    const auto product = inputs.LevelRounding() ? LevelProduct : PanelProduct;
    return product(inputs, rows, weight, {0, weight.rows}, columns,
                   whole.From(rows.begin, columns.begin), into);
  }
  thread_local Scratch<float> scratch;
  const Rows<float> share = Multiply(inputs, rows, weight, columns, scratch);
  for (int64_t r = 0; r < rows.size(); ++r) {
    const Floats to = out.FromRow(rows.begin + r).floats.From(columns.begin);
    if (into == Into::kAdd) {
      auto* sums = static_cast<float*>(to.data);
      for (int64_t n = 0; n < columns.size(); ++n) sums[n] += share[r][n];
    } else {
      to.Write(0, columns.size(), share[r]);
    }
  }
}

void MultiplyBatch(const Workers& workers, const Inputs& inputs, int64_t height,
                   const Weight& weight, Matrix out, Into into) {
  ForEachShare(workers, height, weight, inputs.IsInt8(), [&](Range rows, Range columns) {
    MultiplyShare(inputs, rows, weight, columns, out, into);
  });
}

}  // namespace

void Matmul(const Workers& workers, Matrix x, int64_t rows, const Weight& weight, bool as_int8,
            Matrix out, Into into) {
  const auto multiply = [&](const Workers& crew, Inputs& inputs, Range batch) {
    inputs.Prepare(crew, x.FromRow(batch.begin), batch.size(), weight, as_int8);
    MultiplyBatch(crew, inputs, batch.size(), weight, out.FromRow(batch.begin), into);
  };
  if (rows > kBatchRows && !weight.rounding && weight.rows * weight.columns <= kSmallWeight) {
    const int64_t threads = workers.ThreadsFor(CyclesFor(rows, weight));
    return workers.RunNeighbours(threads, CeilDiv(rows, kOwnBatchRows), [&](int64_t index) {
      const Range batch = Range{0, rows}.Piece(index, kOwnBatchRows);
      // Gemm reads across short rows, which the processor's own prefetching does not follow.
      const int64_t bytes = x.transposed ? 0 : batch.size() * x.stride * x.floats.ElementBytes();
      for (int64_t i = 0; i < bytes; i += kCacheLine)
        Prefetch(x.FromRow(batch.begin).floats.data, i);
      Inputs inputs;
      multiply(Workers::Alone(), inputs, batch);
    });
  }
  Inputs inputs;
  ForEachBatch(rows, BatchRows(x, rows, weight, as_int8),
               [&](Range batch) { multiply(workers, inputs, batch); });
}

void Project(const Workers& workers, Matrix x, int64_t rows, const Projections& parts,
             bool as_int8) {
  // Shares are cut as if the weights stood side by side, each from a whole unit of columns.
  Weight all = parts[0].weight;
  for (const auto& part : parts) all.tile_width = std::max(all.tile_width, part.weight.tile_width);
  const auto width = [&](const Weight& own) { return RoundUp(own.columns, ColumnUnitOf(all)); };
  all.columns = 0;
  for (const auto& part : parts) all.columns += width(part.weight);

  std::array<Inputs, std::tuple_size_v<Projections>> inputs;
  const auto inputs_of = [&](size_t i) -> Inputs& {
    return inputs[Inputs::Serves(parts[0].weight, parts[i].weight, as_int8) ? 0 : i];
  };
  ForEachBatch(rows, BatchRows(rows, all, as_int8), [&](Range batch) {
    for (size_t i = 0; i < parts.size(); ++i) {
      if (&inputs_of(i) != &inputs[i]) continue;
      inputs[i].Prepare(workers, x.FromRow(batch.begin), batch.size(), parts[i].weight, as_int8);
    }
    ForEachShare(workers, batch.size(), all, inputs[0].IsInt8(), [&](Range some, Range columns) {
      for (size_t i = 0; i < parts.size(); ++i) {
        const auto& [weight, out] = parts[i];
        if (const Range own = columns.Within({0, weight.columns}); !own.empty()) {
          MultiplyShare(inputs_of(i), some, weight, own, out.FromRow(batch.begin),
                        Into::kOverwrite);
        }
        columns = {columns.begin - width(weight), columns.end - width(weight)};
      }
    });
  });
}

void GatedMlp(const Workers& workers, Matrix x, int64_t rows, const GatedWeights& weights,
              bool as_int8, Matrix out) {
  const Weight &gate = weights.gate, &up = weights.up;
  const bool shared_inputs = Inputs::Serves(gate, up, as_int8);
  const int64_t stride = PaddedStride(gate.columns);
  Inputs inputs, up_inputs;
  Scratch<float> scratch;
  ForEachBatch(rows, BatchRows(rows, gate, as_int8), [&](Range batch) {
    inputs.Prepare(workers, x.FromRow(batch.begin), batch.size(), gate, as_int8);
    if (!shared_inputs)
      up_inputs.Prepare(workers, x.FromRow(batch.begin), batch.size(), up, as_int8);
    const bool narrow = MultipliesPairs(x.floats.type, batch.size(), weights.down);
    const Matrix hidden{{scratch.Reserve(batch.size() * stride),
                         narrow ? FloatType::kBFloat16 : FloatType::kFloat32},
                        stride};
    ForEachShare(workers, batch.size(), gate, inputs.IsInt8(), [&](Range part, Range columns) {
      thread_local Scratch<float> gate_scratch, up_scratch;
      const Rows<float> gates = Multiply(inputs, part, gate, columns, gate_scratch);
      const Rows<float> ups =
          Multiply(shared_inputs ? inputs : up_inputs, part, up, columns, up_scratch);
      hidden.FromRow(part.begin).floats.From(columns.begin).Visit([&](auto* to) {
        for (int64_t r = 0; r < part.size(); ++r) {
          for (int64_t n = 0; n < columns.size(); n += kLanes) {
            Store(to + r * stride + n,
                  Activate(weights.activation, Load(gates[r] + n)) * Load(ups[r] + n));
          }
        }
      });
    });
    inputs.Prepare(workers, hidden, batch.size(), weights.down, as_int8);
    MultiplyBatch(workers, inputs, batch.size(), weights.down, out.FromRow(batch.begin),
                  Into::kOverwrite);
  });
}

}  // namespace portakern
