// The handlers of the scans.

#include "handlers.h"
#include "scans.h"

namespace portakern {
namespace {

ffi::AnyBuffer ScanResult(ffi::RemainingRets& results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  Require(buffer.has_value(), "a result is missing");
  return **buffer;
}

// A buffer with a row of channels for each token.
template <class Scan>
Floats RowsOf(const ffi::AnyBuffer& buffer, const Scan& scan) {
  Require(HasShape(buffer, {scan.batch, scan.tokens, scan.channels}),
          "a buffer's shape does not match x's");
  return FloatsOf(buffer);
}

Floats LikeX(const ffi::AnyBuffer& buffer, const LinearScan& scan) {
  const Floats floats = RowsOf(buffer, scan);
  Require(floats.type == scan.arrays.x.type, "a buffer's type does not match x's");
  return floats;
}

float* ScanState(const ffi::AnyBuffer& buffer, const LinearScan& scan) {
  return Typed<float>(buffer, ffi::F32, {scan.batch, scan.channels});
}

float* ScanState(const ffi::AnyBuffer& buffer, const SelectiveScan& scan) {
  return Typed<float>(buffer, ffi::F32, {scan.batch, scan.channels, scan.size});
}

// The first two operands are the decay and x.
LinearScan LinearScanOf(const ffi::RemainingArgs& operands, const ffi::Dictionary& attributes,
                        size_t state_index) {
  const ffi::AnyBuffer x = OperandOf(operands, 1);
  const auto shape = x.dimensions();
  Require(shape.size() == 3, "x must have 3 dimensions");
  LinearScan scan{{}, shape[0], shape[1], shape[2], AttributeOf<bool>(attributes, "reverse")};
  scan.arrays.x = FloatsOf(x);
  scan.arrays.decay = LikeX(OperandOf(operands, 0), scan);
  scan.arrays.state = ScanState(OperandOf(operands, state_index), scan);
  return scan;
}

ffi::Error LinearScanHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                             ffi::Dictionary attributes, Result out, Result state) {
  return RunKernel(pool, [&](const Workers& workers) {
    const LinearScan scan = LinearScanOf(operands, attributes, 2);
    RunLinearScan(workers, scan, LikeX(*out, scan), ScanState(*state, scan));
  });
}

// The operands are the decay, every h, its cotangent, the state, and the last h's cotangent.
ffi::Error LinearScanBackwardHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                     ffi::Dictionary attributes, Result d_decay, Result d_x,
                                     Result d_state) {
  return RunKernel(pool, [&](const Workers& workers) {
    const LinearScan scan = LinearScanOf(operands, attributes, 3);
    LinearScanBackward(workers, scan, LikeX(OperandOf(operands, 2), scan),
                       ScanState(OperandOf(operands, 4), scan),
                       {LikeX(*d_decay, scan), LikeX(*d_x, scan), ScanState(*d_state, scan)});
  });
}

// The operands are x, the step, a, b, c, the state and the lengths.
SelectiveScan SelectiveScanOf(const ffi::RemainingArgs& operands) {
  const ffi::AnyBuffer x = OperandOf(operands, 0), a = OperandOf(operands, 2);
  const auto shape = x.dimensions();
  Require(shape.size() == 3 && a.dimensions().size() == 2, "x must have 3 dimensions, and a 2");
  SelectiveScan scan{{}, nullptr, shape[0], shape[1], shape[2], a.dimensions()[1]};
  const auto for_each_token = [&](int i) {
    return Typed<float>(OperandOf(operands, i), ffi::F32, {scan.batch, scan.tokens, scan.size});
  };
  scan.arrays = {FloatsOf(x),
                 RowsOf(OperandOf(operands, 1), scan),
                 Typed<float>(a, ffi::F32, {scan.channels, scan.size}),
                 for_each_token(3),
                 for_each_token(4),
                 ScanState(OperandOf(operands, 5), scan)};
  scan.lengths = Typed<int32_t>(OperandOf(operands, 6), ffi::S32, {scan.batch});
  return scan;
}

ffi::Error SelectiveScanHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                ffi::Dictionary /*attributes*/, Result out, Result state) {
  return RunKernel(pool, [&](const Workers& workers) {
    const SelectiveScan scan = SelectiveScanOf(operands);
    RunSelectiveScan(workers, scan, RowsOf(*out, scan), ScanState(*state, scan));
  });
}

// Both results' cotangents follow.
ffi::Error SelectiveScanBackwardHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                                        ffi::Dictionary attributes, ffi::RemainingRets results) {
  return RunKernel(pool, [&](const Workers& workers) {
    const SelectiveScan scan = SelectiveScanOf(operands);
    const auto parts = AttributeOf<int64_t>(attributes, "parts");
    Require(parts > 0, "parts must be positive");
    const auto in_parts = [&](int i) {
      return Typed<float>(ScanResult(results, i), ffi::F32,
                          {scan.batch, parts, scan.tokens, scan.size});
    };
    const SelectiveArrays gradients{RowsOf(ScanResult(results, 0), scan),
                                    RowsOf(ScanResult(results, 1), scan),
                                    ScanState(ScanResult(results, 2), scan),
                                    in_parts(3),
                                    in_parts(4),
                                    ScanState(ScanResult(results, 5), scan)};
    SelectiveScanBackward(workers, scan, RowsOf(OperandOf(operands, 7), scan),
                          ScanState(OperandOf(operands, 8), scan), parts, gradients);
  });
}

}  // namespace

PK_HANDLER(portakern_linear_scan, LinearScanHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_linear_scan_backward, LinearScanBackwardHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_selective_scan, SelectiveScanHandler,
           Binding().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>())
PK_HANDLER(portakern_selective_scan_backward, SelectiveScanBackwardHandler,
           Binding().RemainingRets())

}  // namespace portakern
