"""Products with weights, and the loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing
import torch
from timing import ONNX, OURS, PLAIN, PYTORCH
from torch.nn import functional

import portakern as pk

from .workload import (
    Workload,
    copies_of,
    jax_rivals,
    normal,
    random,
    rotating,
    torch_with_gradients,
    with_gradients,
)

DEPTH, COLUMNS = 4096, 14336


@functools.lru_cache(maxsize=1)
def _random_weight(depth: int, columns: int) -> np.ndarray:
    return normal(depth, columns, scale=0.02)


@functools.cache
def _int4_weight() -> pk.QuantizedArray:
    return pk.quantize(_random_weight(DEPTH, COLUMNS), "int4", group_size=128)


def _onnx_session(weight: pk.QuantizedArray) -> Any:
    import onnx
    import onnxruntime

    scales = np.asarray(weight.scales, np.float32).swapaxes(1, 2).reshape(COLUMNS, -1)
    values = np.asarray(weight.dequantize()).T.reshape(COLUMNS, -1, weight.group_size)
    codes = (np.rint(values / scales[..., None]) + 8).astype(np.uint8)
    constants = {"w": codes[..., 0::2] | codes[..., 1::2] << 4, "scales": scales.ravel()}
    sizes = {"K": DEPTH, "N": COLUMNS, "bits": 4, "block_size": weight.group_size}
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", accuracy_level=4, **sizes
    )
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, size])
        for name, size in (("x", DEPTH), ("y", COLUMNS))
    )
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    versions = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "matmul", [x], [y], tensors)
    model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = timing.threads()
    # Each session has its own pool, which would go on spinning while the next session runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def int4_matmul(rows: int) -> Workload:
    x, weight = normal(rows, DEPTH), _int4_weight()
    copies = copies_of(weight.nbytes)
    ours = functools.partial(pk.matmul, input_format="int8")
    rivals = jax_rivals(ours, lambda x, w: x @ w.dequantize(), [(x, weight) for _ in copies])
    sessions = [(_onnx_session(weight),) for _ in copies]
    rivals[ONNX] = rotating(lambda session: session.run(None, {"x": x}), sessions)
    # Plain JAX leaves the inputs as floats, and ONNX Runtime rounds them in its own way.
    return Workload(rivals, ONNX, 2 * rows * DEPTH * COLUMNS, weight.nbytes, 2e-2, "int8")


def matmul(
    rows: int, depth: int, columns: int, format: str = "float32", input_format: str | None = None
) -> Workload:
    """By a weight of any dtype or number format, beside PyTorch or plain JAX."""
    x, weight = normal(rows, depth), _random_weight(depth, columns)
    if "float" in format:
        x, weight, plain = x.astype(format), weight.astype(format), jnp.matmul
    else:
        weight, plain = pk.quantize(weight, format), lambda x, w: x @ w.dequantize()
    ours = functools.partial(pk.matmul, input_format=input_format)
    rivals = jax_rivals(ours, plain, [(x, weight) for _ in copies_of(weight.nbytes)])
    tolerance = 2e-2 if input_format or "16" in format else 1e-4
    flops = 2 * rows * depth * columns
    # Without bfloat16 instructions, PyTorch is no yardstick for many rows.
    has_pairs = any("bf16" in name for name in pk.device.DeviceInfo("cpu").instruction_sets or ())
    if format == "float32" or (format == "bfloat16" and (rows == 1 or has_pairs)):
        arrays = [array.astype(np.float32, order="C") for array in (x, weight.T)]
        dtype, copies = getattr(torch, format), copies_of(weight.nbytes)
        tensors = [[torch.tensor(array, dtype=dtype) for array in arrays] for _ in copies]
        rivals[PYTORCH] = rotating(functional.linear, tensors)
    peer = PYTORCH if PYTORCH in rivals else PLAIN
    from_peer = torch.Tensor.float if peer == PYTORCH else np.asarray
    arithmetic = input_format or ("bfloat16" if format == "bfloat16" else "float32")
    return Workload(rivals, peer, flops, weight.nbytes, tolerance, arithmetic, from_peer)


def gated_mlp(rows: int, features: int, hidden: int) -> Workload:
    shapes = (features, hidden), (features, hidden), (hidden, features)
    x, weights = normal(rows, features), [normal(*shape, scale=0.02) for shape in shapes]
    nbytes = 3 * weights[0].nbytes

    def plain(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return jax.nn.silu(x @ gate) * (x @ up) @ down

    rivals = jax_rivals(pk.gated_mlp, plain, [(x, *weights) for _ in copies_of(nbytes)])
    return Workload(rivals, PLAIN, 6 * rows * features * hidden, nbytes)


def cross_entropy(tokens: int = 2048, depth: int = 576, vocabulary: int = 49152) -> Workload:
    labels = random.integers(0, vocabulary, tokens)
    arrays = normal(tokens, depth), normal(depth, vocabulary, scale=0.05), labels, np.float32(1)

    def plain(x: Any, w: Any, labels: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

    peer = torch_with_gradients(lambda x, w, y: torch.nn.functional.cross_entropy(x @ w, y), 2)
    rivals = jax_rivals(
        with_gradients(pk.linear_cross_entropy, 2), with_gradients(plain, 2), [arrays]
    )
    rivals[PYTORCH] = rotating(peer, [list(map(torch.tensor, arrays))])
    return Workload(rivals, PYTORCH, 6 * tokens * depth * vocabulary, arrays[1].nbytes)


def mapped_loss(examples: int = 48, tokens: int = 64, vocabulary: int = 30_000) -> Workload:
    """The loss under `vmap`, beside the same work as one call."""
    labels = random.integers(0, vocabulary, (examples, tokens))
    x, w = normal(examples, tokens, 256), normal(256, vocabulary, scale=0.05)

    def plain(x: Any, w: Any, labels: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

    def mapped(*arrays: Any) -> Any:
        return jax.vmap(pk.linear_cross_entropy, (0, None, 0))(*arrays).mean()

    def rivals(ours: Any) -> dict[str, Any]:
        inputs = [(x, w, labels, np.float32(1))]
        return jax_rivals(with_gradients(ours, 2), with_gradients(plain, 2), inputs)

    found = rivals(mapped) | {"unmapped": rivals(pk.linear_cross_entropy)[OURS]}
    return Workload(found, "unmapped", 6 * x.size * vocabulary, w.nbytes)


def ragged_dot(
    rows: int = 2048, depth: int = 1024, columns: int = 512, experts: int = 32
) -> Workload:
    sizes = random.multinomial(rows, np.full(experts, 1 / experts))
    lhs, rhs = normal(rows, depth), normal(experts, depth, columns)
    copies = copies_of(rhs.nbytes)

    def loop(lhs: Any, rhs: Any) -> Any:
        return torch.cat([x @ w for x, w in zip(lhs.split(sizes.tolist()), rhs, strict=True)])

    rivals = jax_rivals(pk.ragged_dot, jax.lax.ragged_dot, [(lhs, rhs, sizes) for _ in copies])
    rivals[PYTORCH] = rotating(loop, [(torch.tensor(lhs), torch.tensor(rhs)) for _ in copies])
    return Workload(rivals, PYTORCH, 2 * rows * depth * columns, lhs.nbytes + rhs.nbytes)
