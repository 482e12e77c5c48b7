#include "handlers.h"
#include "matmul.h"

namespace portakern {
namespace {

// Reads the weights that follow x. Each is one operand of floats, or two of codes and scales, and
// has three numbers in the attribute `weights`: its columns, its bits (0 for floats), and its
// group size or, for floats, whether it is transposed.
class WeightReader {
 public:
  WeightReader(const ffi::RemainingArgs& operands, const ffi::Dictionary& attributes)
      : operands_(operands),
        numbers_(AttributeOf<ffi::Span<const int64_t>>(attributes, "weights")) {}

  Weight Next(int64_t rows) {
    Require(number_ + 3 <= numbers_.size(), "a weight is not described");
    Weight weight;
    weight.rows = rows;
    weight.columns = numbers_[number_++];
    weight.bits = numbers_[number_++];
    const int64_t detail = numbers_[number_++];
    const ffi::AnyBuffer data = OperandOf(operands_, operand_++);
    if (!weight.IsQuantized()) {
      weight.floats = FloatsOf(data);
      weight.transposed = detail != 0;
      Require(weight.transposed ? HasShape(data, {weight.columns, rows})
                                : HasShape(data, {rows, weight.columns}),
              "a weight's shape does not match its input");
      return weight;
    }
    const ffi::AnyBuffer scales = OperandOf(operands_, operand_++);
    Require(weight.bits == 4 || weight.bits == 8, "codes must have 4 or 8 bits");
    Require(detail > 0 && detail % kRowBlock == 0, "groups must be whole blocks");
    Require(data.element_type() == ffi::U32 && data.dimensions().size() == 3 &&
                scales.element_type() == ffi::BF16,
            "codes must be uint32 tiles, and scales bfloat16");
    const int64_t width = weight.tile_width = data.dimensions()[2];
    Require(width >= 16 && (width & (width - 1)) == 0, "a tile's width must be a power of two");
    weight.group_size = detail;
    const int64_t tiles = CeilDiv(weight.columns, width);
    Require(weight.columns >= 0 && HasShape(data, {tiles, weight.Blocks() * weight.bits, width}) &&
                HasShape(scales, {tiles, weight.Groups(), width}),
            "a quantized weight's codes or scales do not match its shape");
    weight.codes = static_cast<const uint32_t*>(data.untyped_data());
    weight.scales = static_cast<const BFloat16*>(scales.untyped_data());
    return weight;
  }

 private:
  const ffi::RemainingArgs& operands_;
  ffi::Span<const int64_t> numbers_;
  size_t operand_ = 1, number_ = 0;
};

// The rows of x [..., K] and of out [..., N].
int64_t RowsOf(const ffi::AnyBuffer& x, const ffi::AnyBuffer& out, int64_t columns) {
  const auto in = x.dimensions(), result = out.dimensions();
  Require(in.size() == result.size() && result.back() == columns &&
              std::equal(in.begin(), in.end() - 1, result.begin()),
          "the result's shape does not match the operands");
  return columns == 0 ? 0 : static_cast<int64_t>(out.element_count()) / columns;
}

int64_t DepthOf(const ffi::AnyBuffer& x) {
  Require(x.dimensions().size() >= 1, "x must not be a scalar");
  return x.dimensions().back();
}

bool WantsInt8(const ffi::Dictionary& attributes, std::initializer_list<Weight> weights) {
  const bool as_int8 = AttributeOf<bool>(attributes, "as_int8");
  for (const Weight& weight : weights) {
    Require(!as_int8 || weight.IsQuantized(), "int8 inputs need quantized weights");
  }
  return as_int8;
}

ffi::Error MatmulHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                         ffi::Dictionary attributes, ffi::Result<ffi::AnyBuffer> out) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer x = OperandOf(operands, 0);
    const Weight weight = WeightReader(operands, attributes).Next(DepthOf(x));
    Matmul(workers, FloatsOf(x), RowsOf(x, *out, weight.columns), weight,
           WantsInt8(attributes, {weight}), FloatsOf(*out));
  });
}

Activation ActivationOf(std::string_view name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_exact") return Activation::kGeluExact;
  Require(name == "relu", "unknown activation");
  return Activation::kRelu;
}

ffi::Error GatedMlpHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                           ffi::Dictionary attributes, ffi::Result<ffi::AnyBuffer> out) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer x = OperandOf(operands, 0);
    WeightReader reader(operands, attributes);
    const Weight gate = reader.Next(DepthOf(x)), up = reader.Next(DepthOf(x));
    Require(gate.columns == up.columns, "gate and up must have one shape");
    const Weight down = reader.Next(gate.columns);
    const Activation activation =
        ActivationOf(AttributeOf<std::string_view>(attributes, "activation"));
    GatedMlp(workers, FloatsOf(x), RowsOf(x, *out, down.columns), {gate, up, down, activation},
             WantsInt8(attributes, {gate, up, down}), FloatsOf(*out));
  });
}

}  // namespace

PK_HANDLER(portakern_matmul, MatmulHandler, Binding().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_gated_mlp, GatedMlpHandler, Binding().Ret<ffi::AnyBuffer>())

}  // namespace portakern
