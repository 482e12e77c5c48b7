// The handler of `argsort`.

#include "handlers.h"
#include "sort.h"

namespace portakern {
namespace {

ffi::Error ArgsortHandler(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                          ffi::Dictionary /*attributes*/, Result order) {
  return RunKernel(pool, [&](const Workers& workers) {
    const ffi::AnyBuffer keys = OperandOf(operands, 0);
    Require(keys.dimensions().size() == 2, "the keys must have 2 dimensions");
    const int64_t rows = keys.dimensions()[0], size = keys.dimensions()[1];
    Require(size <= std::numeric_limits<int32_t>::max(), "a row's indices must fit in int32");
    Argsort(workers, Typed<int32_t>(keys, ffi::S32, {rows, size}), rows, size,
            Typed<int32_t>(*order, ffi::S32, {rows, size}));
  });
}

}  // namespace

PK_HANDLER(portakern_argsort, ArgsortHandler, Binding().Ret<ffi::AnyBuffer>())

}  // namespace portakern
