// The handlers of dense layers in float32: convolutions, MLPs and the gradients of weights.

#include "conv.h"
#include "dense.h"
#include "handlers_windows.h"
#include "mlp.h"

namespace portakern {
namespace {

int64_t SizeOf(const ffi::AnyBuffer& buffer, size_t axis) {
  Require(axis < buffer.dimensions().size(), "a buffer has too few dimensions");
  return buffer.dimensions()[axis];
}

float* MatrixOf(const ffi::AnyBuffer& buffer, int64_t rows, int64_t columns) {
  return Typed<float>(buffer, ffi::F32, {rows, columns});
}

// Each of a convolution's three handlers writes one of x, w and y, or its gradient, and reads the
// other two in that order.
enum class Written { kX, kW, kY };

template <Written kWritten>
ffi::Error ConvHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                       ffi::Dictionary attributes, Result result) {
  return RunKernel(pool, [&](const Workers& workers) {
    std::vector<ffi::AnyBuffer> buffers{OperandOf(operands, 0), OperandOf(operands, 1)};
    buffers.insert(buffers.begin() + static_cast<int>(kWritten), *result);
    const Windows windows = ReadWindows(buffers[0], buffers[2], attributes);
    const int64_t outputs = buffers[2].dimensions().back();
    float *x = Float32Data(buffers[0]), *y = Float32Data(buffers[2]);
    float* w = MatrixOf(buffers[1], windows.Taps() * windows.channels, outputs);
    if (kWritten == Written::kY) Conv(workers, windows, outputs, x, w, y);
    if (kWritten == Written::kX) ConvInputGradient(workers, windows, outputs, y, w, x);
    if (kWritten == Written::kW) ConvWeightGradient(workers, windows, outputs, x, y, w);
  });
}

// x and the result's cotangent.
ffi::Error WeightGradientHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                 ffi::Dictionary /*attributes*/, Result d_w) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer inputs = OperandOf(operands, 0);
    const int64_t rows = SizeOf(inputs, 0), depth = SizeOf(*d_w, 0), columns = SizeOf(*d_w, 1);
    const float* x = MatrixOf(inputs, rows, depth);
    const auto copied = [&](Range some, Range part, Rows<float> to) {
      for (int64_t r = 0; r < some.size(); ++r) {
        const float* from = x + (some.begin + r) * depth + part.begin;
        PrefetchRow(from, depth, part.size());
        std::copy_n(from, part.size(), to[r]);
      }
    };
    WeightGradient(workers, copied, MatrixOf(OperandOf(operands, 1), rows, columns), rows, depth,
                   columns, MatrixOf(*d_w, depth, columns));
  });
}

MlpForm FormOf(const ffi::Dictionary& attributes, int64_t rows, int64_t features, int64_t hidden,
               int64_t columns) {
  Require(features > 0 && hidden > 0 && columns > 0, "an MLP's weights must not be empty");
  const auto activation = ActivationOf(AttributeOf<std::string_view>(attributes, "activation"));
  return {rows, features, hidden, columns, activation, AttributeOf<bool>(attributes, "transposed")};
}

float* LayerOf(const ffi::AnyBuffer& w, int64_t inputs, int64_t outputs, bool transposed) {
  return transposed ? MatrixOf(w, outputs, inputs) : MatrixOf(w, inputs, outputs);
}

// x, up, the bias and, unless it is one layer, down. `kept` is empty unless it is wanted.
ffi::Error MlpHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::Dictionary attributes,
                      Result out, Result kept) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer x = OperandOf(operands, 0), bias = OperandOf(operands, 2);
    const MlpForm n =
        FormOf(attributes, SizeOf(x, 0), SizeOf(x, 1), SizeOf(bias, 0), SizeOf(*out, 1));
    const bool has_down = operands.size() > 3;
    Mlp(workers, n, MatrixOf(x, n.rows, n.features),
        LayerOf(OperandOf(operands, 1), n.features, n.hidden, n.transposed),
        Typed<float>(bias, ffi::F32, {n.hidden}),
        has_down ? LayerOf(OperandOf(operands, 3), n.hidden, n.columns, n.transposed) : nullptr,
        MatrixOf(*out, n.rows, has_down ? n.columns : n.hidden),
        kept->element_count() ? MatrixOf(*kept, n.rows, n.hidden) : nullptr);
  });
}

// What the MLP kept, the result's cotangent and, for the gradient in the former, down.
template <bool kInHidden>
ffi::Error MlpGradientHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                              ffi::Dictionary attributes, Result out) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer first = OperandOf(operands, 0), second = OperandOf(operands, 1);
    const MlpForm n = FormOf(attributes, SizeOf(first, 0), 1, SizeOf(first, 1), SizeOf(second, 1));
    const float* kept = MatrixOf(first, n.rows, n.hidden);
    const float* d_out = MatrixOf(second, n.rows, n.columns);
    if (kInHidden) {
      MlpHiddenGradient(workers, n, kept, d_out,
                        LayerOf(OperandOf(operands, 2), n.hidden, n.columns, n.transposed),
                        MatrixOf(*out, n.rows, n.hidden));
    } else {
      MlpDownGradient(workers, n, kept, d_out, MatrixOf(*out, n.hidden, n.columns));
    }
  });
}

auto OneResult() { return Binding().Ret<ffi::AnyBuffer>(); }

}  // namespace

PK_HANDLER(portakern_conv, ConvHandler<Written::kY>, OneResult())
PK_HANDLER(portakern_conv_input_gradient, ConvHandler<Written::kX>, OneResult())
PK_HANDLER(portakern_conv_weight_gradient, ConvHandler<Written::kW>, OneResult())
PK_HANDLER(portakern_mlp, MlpHandler, OneResult().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_mlp_down_gradient, MlpGradientHandler<false>, OneResult())
PK_HANDLER(portakern_mlp_hidden_gradient, MlpGradientHandler<true>, OneResult())
PK_HANDLER(portakern_weight_gradient, WeightGradientHandler, OneResult())

}  // namespace portakern
