"""The three steps that Pallas has no primitive for, written for each register."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from portakern._backends.cuda.mosaic.vectors import MATRIX

_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def gather(ref: Any, index: jax.Array, layout: Any = MATRIX, *, in_runs: bool = False) -> jax.Array:
    """`ref[index]` for a flat array in global memory. Every index must be in range.

    With `in_runs`, each register's indices count up from a multiple of their number: one load.
    """
    is_signed = jnp.issubdtype(ref.dtype, jnp.signedinteger)
    is_float = jnp.issubdtype(ref.dtype, jnp.floating)

    def load(_: Any, ref: Any, index: Any) -> Any:
        element = ir.MemRefType(ref.type).element_type

        def register(places: Any) -> Any:
            run = ir.VectorType.get(places.type.shape, element)
            if in_runs:
                return llvm.load(run, _pointer(ref, _lanes(places)[0]))
            each = [llvm.load(element, _pointer(ref, place)) for place in _lanes(places)]
            return vector.from_elements(run, each)

        registers = np.vectorize(register, [object])(index.registers)
        return _array(registers, index.layout, None if is_float else is_signed)

    return plgpu.inline_mgpu(
        arg_types=(_READ_ONLY, layout),
        return_type=plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout=layout),
    )(load)(ref, index)


def scatter_add(ref: Any, index: jax.Array, values: jax.Array) -> None:
    """Adds each float32 value but zero to `ref[index]`, atomically and so in no fixed order."""

    def add(_: Any, ref: Any, index: Any, values: Any) -> None:
        for places, terms in zip(index.registers.flat, values.registers.flat, strict=True):
            for place, term in zip(_lanes(places), _lanes(terms), strict=True):
                with mgpu.when(arith.cmpf(arith.CmpFPredicate.UNE, term, mgpu.c(0, term.type))):
                    how = llvm.AtomicBinOp.fadd, _pointer(ref, place), term
                    llvm.atomicrmw(*how, llvm.AtomicOrdering.monotonic, syncscope="device")

    plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MATRIX, MATRIX))(add)(ref, index, values)


def as_left_factor(matrix: jax.Array) -> jax.Array:
    """16-bit sums as `mma`'s left operand. Each thread already holds its values, in that order."""
    layout = plgpu.Layout.MMA_LHS(matrix.dtype)

    def regroup(_: Any, matrix: Any) -> Any:
        target = layout.to_mgpu()
        # Without the barrier MLIR sees the same registers come and go, and drops the step.
        registers = mgpu.optimization_barrier(matrix).registers
        return _array(registers.reshape(target.registers_shape(matrix.shape)), target, None)

    return plgpu.inline_mgpu(
        arg_types=(MATRIX,),
        return_type=plgpu.ShapeDtypeStruct(matrix.shape, matrix.dtype, layout=layout),
    )(regroup)(matrix)


def _array(registers: Any, layout: Any, is_signed: bool | None) -> Any:
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def _lanes(register: Any) -> list[Any]:
    return [vector.extract(register, [], [lane]) for lane in range(register.type.shape[0])]


def _pointer(ref: Any, index: Any) -> Any:
    start = llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu.utils.memref_ptr(ref))
    return mgpu.utils.getelementptr(start, [index], ir.MemRefType(ref.type).element_type)
