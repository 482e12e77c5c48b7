// The handlers of the kernels that multiply by weights.

#include "cross_entropy.h"
#include "decoding.h"
#include "handlers.h"
#include "matmul.h"
#include "products.h"
#include "ragged_dot.h"

namespace portakern {
namespace {

// Reads x, then the weights. Each has five numbers in the attribute `weights`: its columns, whether
// it is transposed, its Format, its group size and its Parts. Its operands are floats, or else
// codes, scales and those parts. Operands that are never read only make the call wait for them.
class OperandReader {
 public:
  OperandReader(const ffi::RemainingArgs& operands, const ffi::Dictionary& attributes)
      : operands_(operands),
        attributes_(attributes),
        numbers_(AttributeOf<ffi::Span<const int64_t>>(attributes, "weights")),
        x_(OperandOf(operands, 0)) {
    Require(x_.dimensions().size() >= 1, "x must not be a scalar");
    for (size_t i = 0; i + 1 < x_.dimensions().size(); ++i) rows_ *= x_.dimensions()[i];
  }

  int64_t Rows() const { return rows_; }
  int64_t Depth() const { return x_.dimensions().back(); }
  Matrix X() const { return {FloatsOf(x_), Depth()}; }

  // As X, but it may hold levels that were rounded already.
  Matrix XOrLevels(Rounding rounding) const {
    if (!rounding || rounding.rotates || x_.element_type() != ffi::S8) return X();
    return {{x_.untyped_data(), FloatType::kLevels}, Depth()};
  }

  // The attribute holds the terms in a group, or 0 for floats, and the block of the rotation.
  Rounding RoundingOf(std::string_view name) const {
    const auto numbers = AttributeOf<ffi::Span<const int64_t>>(attributes_, name);
    Require(numbers.size() == 2 && (numbers[1] == 0 || numbers[1] == kRotationBlock),
            "unknown rotation");
    const int64_t group = numbers[0];
    Require(group == 0 || (group >= kLevelPiece && kMostDepth % group == 0), "unknown group size");
    return {group, numbers[1] != 0};
  }

  // The next weight, with the attribute `rounding`.
  Weight NextRoundedWeight(int64_t experts = 1) {
    Weight weight = NextWeight(Depth(), experts);
    weight.rounding = RoundingOf("rounding");
    Require(!weight.rounding || !weight.IsQuantized(), "a quantized weight is not rounded again");
    return weight;
  }

  // A buffer with a row for each of x's.
  Matrix PerRow(const ffi::AnyBuffer& buffer, int64_t columns) const {
    Require(static_cast<int64_t>(buffer.element_count()) == rows_ * columns,
            "a buffer's shape does not match x");
    return {FloatsOf(buffer), columns};
  }

  ffi::AnyBuffer Next() { return OperandOf(operands_, operand_++); }

  // As a matrix whose rows are all the same. Its data is null if the operand is empty.
  Matrix NextVector(int64_t size) {
    const ffi::AnyBuffer buffer = Next();
    if (buffer.element_count() == 0) return {};
    Require(HasShape(buffer, {size}), "a scale or a bias has the wrong shape");
    return {FloatsOf(buffer), 0};
  }

  // x after an RMS norm with the next operand as its scale, or x itself if that is empty.
  Matrix NextNormed(const Workers& workers, Scratch<float>& scratch) {
    const Floats scale = NextVector(Depth()).floats;
    if (!scale.data) return X();
    return Normed(workers, X(), rows_, scale, AttributeOf<float>(attributes_, "epsilon"), scratch);
  }

  void AddNextBias(Matrix out) {
    if (const Matrix bias = NextVector(out.stride); bias.floats.data) AddRows(out, rows_, bias);
  }

  std::vector<Range> NextGroups() {
    const ffi::AnyBuffer sizes = Next();
    const auto count = static_cast<int64_t>(sizes.element_count());
    return GroupRanges(DataOf<int32_t>(sizes, ffi::S32, count), count, rows_);
  }

  Weight NextWeight(int64_t rows, int64_t experts = 1) {
    Require(number_ + 5 <= numbers_.size(), "a weight is not described");
    Weight weight;
    weight.rows = rows;
    weight.columns = numbers_[number_++];
    weight.transposed = numbers_[number_++] != 0;
    const int64_t format = numbers_[number_++];
    Require(format >= 0 && format <= static_cast<int64_t>(Format::kE5M2), "unknown format");
    weight.group_size = numbers_[number_++];
    const int64_t parts = numbers_[number_++];
    weight.batch_invariant = (parts & kBatchInvariant) != 0;
    Require(weight.columns >= 0, "a weight's columns must not be negative");
    const ffi::AnyBuffer data = Next();
    if (format == 0) {
      weight.floats = FloatsOf(data);
      weight.stride = weight.StoredColumns();
      Require(static_cast<int64_t>(data.element_count()) == experts * rows * weight.columns,
              "a weight's shape does not match its input");
      return weight;
    }
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): its range is checked above
    weight.SetFormat(static_cast<Format>(format));
    Require(weight.group_size > 0 && weight.group_size % kHalfBlock == 0,
            "groups must be whole half-blocks");
    Require(data.dimensions().size() >= 3, "codes must be in tiles");
    const int64_t width = weight.tile_width = data.dimensions().back();
    Require(width >= 16 && (width & (width - 1)) == 0, "a tile's width must be a power of two");
    const int64_t columns = experts * RoundUp(weight.StoredColumns(), width);
    weight.codes = DataOf<uint32_t>(data, ffi::U32, columns * weight.Blocks() * weight.bits);
    weight.scales = NextGroupValues(columns * weight.Groups(), parts);
    if (parts & kShifts) weight.shifts = NextGroupValues(columns * weight.Groups(), parts);
    if (parts & kOuterScales) weight.outer_scales = DataOf<float>(Next(), ffi::F32, columns);
    if (parts & kUnits) {
      Require(weight.StoredRows() % kUnitRows == 0, "units need whole blocks of rows");
      const int64_t count = columns * weight.StoredRows() / kUnitRows;
      weight.scale_units = DataOf<Float16>(Next(), ffi::F16, count);
      if (parts & kShifts) weight.offset_units = DataOf<Float16>(Next(), ffi::F16, count);
    }
    return weight;
  }

  bool WantsInt8(std::initializer_list<Weight> weights) const {
    const bool as_int8 = AttributeOf<bool>(attributes_, "as_int8");
    for (const Weight& weight : weights) {
      Require(!as_int8 || weight.TakesInt8(), "int8 inputs need integer weights");
    }
    return as_int8;
  }

  template <class T>
  static T* DataOf(const ffi::AnyBuffer& buffer, ffi::DataType type, int64_t count) {
    Require(buffer.element_type() == type && static_cast<int64_t>(buffer.element_count()) == count,
            "a buffer has the wrong type or size");
    return static_cast<T*>(buffer.untyped_data());
  }

 private:
  enum Parts : uint8_t {
    kShifts = 1,
    kOuterScales = 2,
    kPowerScales = 4,
    kBatchInvariant = 8,
    kUnits = 16
  };

  GroupValues NextGroupValues(int64_t count, int64_t parts) {
    using Type = GroupValues::Type;
    const ffi::AnyBuffer buffer = Next();
    const ffi::DataType type = buffer.element_type();
    const void* data = DataOf<void>(buffer, type, count);
    if (type == ffi::U8) return {data, parts & kPowerScales ? Type::kE8M0 : Type::kE4M3};
    if (type == ffi::S8) return {data, Type::kInt8};
    if (type == ffi::BF16) return {data, Type::kBFloat16};
    Require(type == ffi::F16 || type == ffi::F32, "scales and shifts must be floats or bytes");
    return {data, type == ffi::F16 ? Type::kFloat16 : Type::kFloat32};
  }

  const ffi::RemainingArgs& operands_;
  const ffi::Dictionary& attributes_;
  ffi::Span<const int64_t> numbers_;
  ffi::AnyBuffer x_;
  int64_t rows_ = 1;
  size_t operand_ = 1, number_ = 0;
};

ffi::Error MatmulHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                         ffi::Dictionary attributes, Result out) {
  return RunKernel(pool, [&](const Workers& workers) {
    OperandReader reader(operands, attributes);
    const Weight weight = reader.NextRoundedWeight();
    Matmul(workers, reader.X(), reader.Rows(), weight, reader.WantsInt8({weight}),
           reader.PerRow(*out, weight.columns));
  });
}

// x and the weights.
ffi::Error GatedMlpHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                           ffi::Dictionary attributes, Result out) {
  return RunKernel(pool, [&](const Workers& workers) {
    OperandReader reader(operands, attributes);
    const Weight gate = reader.NextWeight(reader.Depth()), up = reader.NextWeight(reader.Depth());
    Require(gate.columns == up.columns, "gate and up must have one shape");
    const Weight down = reader.NextWeight(gate.columns);
    const auto activation = ActivationOf(AttributeOf<std::string_view>(attributes, "activation"));
    GatedMlp(workers, reader.X(), reader.Rows(), {gate, up, down, activation},
             reader.WantsInt8({gate, up, down}), reader.PerRow(*out, down.columns));
  });
}

// x, three weights, the norm's scale and three biases.
ffi::Error QkvProjectionHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                ffi::Dictionary attributes, Result query, Result key,
                                Result value) {
  return RunKernel(pool, [&](const Workers& workers) {
    OperandReader reader(operands, attributes);
    const auto next = [&](Result& out) -> Projection {
      const Weight weight = reader.NextWeight(reader.Depth());
      return {weight, reader.PerRow(*out, weight.columns)};
    };
    const Projections parts{next(query), next(key), next(value)};
    const bool as_int8 = reader.WantsInt8({parts[0].weight, parts[1].weight, parts[2].weight});
    Scratch<float> scratch;
    Project(workers, reader.NextNormed(workers, scratch), reader.Rows(), parts, as_int8);
    for (const Projection& part : parts) reader.AddNextBias(part.out);
  });
}

// x, the group sizes, the weights.
ffi::Error RaggedDotHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                            ffi::Dictionary attributes, Result out) {
  return RunKernel(pool, [&](const Workers& workers) {
    OperandReader reader(operands, attributes);
    const std::vector<Range> groups = reader.NextGroups();
    const Weight weights = reader.NextRoundedWeight(static_cast<int64_t>(groups.size()));
    RaggedDot(workers, reader.X(), reader.Rows(), groups, weights, reader.WantsInt8({weights}),
              reader.PerRow(*out, weights.columns));
  });
}

// x, the group sizes, the result's cotangent.
ffi::Error RaggedWeightGradientHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                       ffi::Dictionary attributes, Result out) {
  return RunKernel(pool, [&](const Workers& workers) {
    OperandReader reader(operands, attributes);
    const std::vector<Range> groups = reader.NextGroups();
    const int64_t columns = out->dimensions().size() == 3 ? out->dimensions().back() : 0;
    Require(HasShape(*out, {static_cast<int64_t>(groups.size()), reader.Depth(), columns}),
            "the gradient must have the weights' shape");
    const Rounding rounding = reader.RoundingOf("rounding");
    RaggedWeightGradient(workers, reader.XOrLevels(rounding), reader.PerRow(reader.Next(), columns),
                         groups, rounding, FloatsOf(*out));
  });
}

// x, the weight, the labels and, unless both gradients are empty, the coefficients.
ffi::Error CrossEntropyHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                               ffi::Dictionary attributes, Result statistics, Result d_x,
                               Result d_weight) {
  return RunKernel(pool, [&](const Workers& workers) {
    OperandReader reader(operands, attributes);
    const auto floats = [](const ffi::AnyBuffer& buffer, int64_t count) {
      return OperandReader::DataOf<float>(buffer, ffi::F32, count);
    };
    const int64_t tokens = reader.Rows(), depth = reader.Depth();
    LogitSweep sweep{reader.X(), tokens, reader.NextRoundedWeight()};
    sweep.x_rounding = reader.RoundingOf("x_rounding");
    sweep.weight_rounding = reader.RoundingOf("weight_rounding");
    Require(!sweep.x_rounding || sweep.weight.rounding,
            "a gradient is rounded only with its product");
    sweep.in_bfloat16 = AttributeOf<bool>(attributes, "in_bfloat16");
    sweep.labels = OperandReader::DataOf<int32_t>(reader.Next(), ffi::S32, tokens);
    sweep.soft_cap = AttributeOf<float>(attributes, "soft_cap");
    sweep.extended = AttributeOf<bool>(attributes, "extended");
    sweep.statistics = floats(*statistics, sweep.StatisticCount() * tokens);
    if (d_x->element_count()) sweep.d_x = floats(*d_x, tokens * depth);
    if (d_weight->element_count()) sweep.d_weight = floats(*d_weight, depth * sweep.weight.columns);
    if (sweep.d_x || sweep.d_weight) {
      sweep.coefficients = floats(reader.Next(), sweep.CoefficientCount() * tokens);
    }
    SweepLogits(workers, sweep);
  });
}

}  // namespace

PK_HANDLER(portakern_matmul, MatmulHandler, Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_gated_mlp, GatedMlpHandler, Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_qkv_projection, QkvProjectionHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_ragged_dot, RaggedDotHandler, Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_ragged_weight_gradient, RaggedWeightGradientHandler,
           Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_cross_entropy, CrossEntropyHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())

}  // namespace portakern
