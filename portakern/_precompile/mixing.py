"""Which primitives keep the slices along an operand's axis apart. Any other may mix them.

Reducing, contracting or cutting an axis needs no rule here: the result's shape shows it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jax.core import ShapedArray

from portakern._dispatch.rules.computation import bare

# A `jax.named_scope` for code that moves a batch's rows about and puts each back unaffected by the
# others, which its primitives cannot show.
ROWS_APART = "portakern_rows_apart"

_NEVER_MIX = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt
    igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max
    min mul mulhi ne neg nextafter not one_minus_square or polygamma population_count pow real
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta

    bitcast_convert_type convert_element_type copy device_put mesh_cast name pvary reduce_precision
    reshard sharding_constraint stop_gradient

    argmax argmin broadcast_in_dim concatenate dot_general reduce reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum reduce_xor reshape split squeeze stack tile transpose unstack

    random_bits random_clone random_fold_in random_gamma random_seed random_split random_unwrap
    random_wrap threefry2x32
    """.split()  # noqa: SIM905
)

Params = Mapping[str, Any]
Shape = Sequence[int]
# From a primitive's parameters and an operand's shape, the axes that it works along.
Rule = Callable[[Params, Shape], Collection[int]]


def _windowed(params: Params, shape: Shape) -> list[int]:
    windows = zip(params["window_dimensions"], params["window_strides"], strict=True)
    return [i for i, each in enumerate(windows) if each != (1, 1) or any(params["padding"][i])]


def _sliced(params: Params, shape: Shape) -> list[int]:
    strides = params["strides"] or [1] * len(shape)
    return [i for i, start in enumerate(params["start_indices"]) if start or strides[i] != 1]


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_ALONG: dict[str, Rule] = {
    **_each("cumlogsumexp cummax cummin cumprod cumsum", lambda p, _: [p["axis"]]),
    **_each("reduce_window reduce_window_max reduce_window_min reduce_window_sum", _windowed),
    **_each("select_and_gather_add select_and_scatter_add", _windowed),
    **_each(
        "cholesky eig eigh householder_product lu qr svd triangular_solve",
        lambda _, shape: range(len(shape))[-2:],
    ),
    "dynamic_slice": lambda p, shape: [i for i, n in enumerate(shape) if n != p["slice_sizes"][i]],
    "fft": lambda p, shape: range(len(shape))[-len(p["fft_lengths"]) :],
    "pad": lambda p, _: [i for i, config in enumerate(p["padding_config"]) if any(config)],
    "rev": lambda p, _: p["dimensions"],
    "slice": _sliced,
    "sort": lambda p, _: [p["dimension"]],
    "top_k": lambda p, shape: [p.get("axis", len(shape) - 1)],
}


def keeps_apart(equation: Any, operand: int, axis: int, numbered: Collection[int]) -> bool:
    """`numbered` has the columns of a gather's or scatter's indices that hold each row's number."""
    name, params = equation.primitive.name, equation.params
    types: list[ShapedArray] = [variable.aval for variable in equation.invars]
    shape = types[operand].shape
    if name in _ALONG:
        return axis not in _ALONG[name](params, shape)
    if name == "dynamic_update_slice":
        return types[0].shape[axis] == types[1].shape[axis]
    if name == "conv_general_dilated":
        batch = params["dimension_numbers"].lhs_spec[0]
        return (operand, axis, params["batch_group_count"]) == (0, batch, 1)
    if name == "gather" or name.startswith("scatter"):
        return operand > 0 or _indexes_own_row(equation, axis, numbered)
    if "computation" in params:  # An op names the dimensions that it treats independently.
        operands, results = params["computation"].axes(list(map(bare, types)))
        label = operands[operand][axis]
        return label is not None and all(label in result for result in results)
    return name in _NEVER_MIX


def _indexes_own_row(equation: Any, axis: int, numbered: Collection[int]) -> bool:
    numbers, length = equation.params["dimension_numbers"], equation.invars[0].aval.shape[axis]
    if equation.primitive.name == "gather":
        indexed, window = numbers.start_index_map, equation.params["slice_sizes"][axis]
    else:
        indexed, updates = numbers.scatter_dims_to_operand_dims, equation.invars[2].aval.shape
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        place = axis - sum(each < axis for each in single)
        window = 1 if axis in single else updates[numbers.update_window_dims[place]]
    if axis in indexed:
        return window == 1 and indexed.index(axis) in numbered
    return axis in numbers.operand_batching_dims or window == length
