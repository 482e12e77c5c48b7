"""The kernels' workloads: the same data for portakern, plain JAX and the fastest peer."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import optax
import timing
import torch

import portakern as pk

OURS, PORTABLE, PLAIN, PYTORCH, ONNX = (
    "portakern",
    "portable",
    "plain JAX",
    "PyTorch",
    "ONNX Runtime",
)
# Weights are rotated through this many bytes, so that no cache holds them between calls.
_ROTATED_BYTES = 256 << 20
_DEPTH, _COLUMNS = 4096, 14336
_random = np.random.default_rng(0)


@dataclasses.dataclass
class Workload:
    """Each rival's first call takes the same inputs, and returns arrays that must agree."""

    rivals: dict[str, Callable[[], Any]]
    peer: str
    flops: float
    bytes_read: float
    tolerance: float = 1e-4
    arithmetic: str = "float32"  # whose limit applies
    # Turns the peer's results to JAX's layout, outside the timing.
    from_peer: Callable[[Any], Any] = lambda array: array

    def check(self, names: Iterable[str]) -> None:
        """Raises unless each of these rivals agrees with plain JAX."""
        wanted = jax.tree.leaves(self.rivals[PLAIN]())
        for name in set(names) - {PLAIN}:
            arrays = jax.tree.leaves(self.rivals[name]())
            arrays = map(self.from_peer, arrays) if name == self.peer else arrays
            for pair in zip(arrays, wanted, strict=True):
                got, right = (np.asarray(array).astype(np.float64) for array in pair)
                if (
                    not (error := np.linalg.norm(got - right) / np.linalg.norm(right))
                    < self.tolerance
                ):
                    raise RuntimeError(f"{name} is {error:.1e} from plain JAX.")

    def time(self, names: Iterable[str], rounds: int) -> dict[str, timing.Timing]:
        rivals = {name: self.rivals[name] for name in names}
        self.check(rivals)
        return timing.in_turns(rivals, rounds)


def normal(*shape: int, scale: float = 1) -> np.ndarray:
    return _random.standard_normal(shape, np.float32) * np.float32(scale)


def _rotating(function: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> Callable[[], Any]:
    turns = itertools.cycle(inputs)
    return lambda: function(*next(turns))


def copies_of(nbytes: int) -> range:
    return range(min(-(-_ROTATED_BYTES // nbytes), 64))


def jax_rivals(ours: Any, plain: Any, inputs: Sequence[Sequence[Any]]) -> dict[str, Any]:
    inputs = jax.tree.map(jnp.array, inputs)

    def rival(function: Any, kernel: str | None) -> Callable[[], Any]:
        @jax.jit
        def run(*arrays: Any) -> Any:
            with pk.use(kernel):
                return function(*arrays)

        return _rotating(lambda *a: jax.block_until_ready(run(*a)), inputs)

    return {OURS: rival(ours, None), PORTABLE: rival(ours, "xla"), PLAIN: rival(plain, None)}


def _with_gradients(function: Any, count: int) -> Any:
    """The last argument is the cotangent."""

    def run(*arrays: Any) -> Any:
        out, pull_back = jax.vjp(lambda *a: function(*a, *arrays[count:-1]), *arrays[:count])
        return out, *pull_back(arrays[-1])

    return run


def _torch_with_gradients(function: Any, count: int) -> Any:
    def run(*tensors: Any) -> Any:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        out = function(*inputs, *tensors[count:-1])
        return out.detach(), *torch.autograd.grad(out, inputs, tensors[-1])

    return run


def attention(
    queries: int, keys: int, heads: int, key_heads: int, size: int, backward: bool = False
) -> Workload:
    causal = queries == keys
    arrays = [normal(1, queries, heads, size), *(normal(1, keys, key_heads, size) for _ in "kv")]
    ours, plain = (
        functools.partial(module.dot_product_attention, is_causal=causal) for module in (pk, jax.nn)
    )
    peer = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True
    )
    if backward:
        arrays.append(normal(1, queries, heads, size))
        ours, plain = _with_gradients(ours, 3), _with_gradients(plain, 3)
        peer = _torch_with_gradients(peer, 3)
    nbytes = sum(array.nbytes for array in arrays)
    copies = range(1) if causal else copies_of(nbytes)
    tensors = [[torch.tensor(a).transpose(1, 2).contiguous() for a in arrays] for _ in copies]
    rivals = jax_rivals(ours, plain, [arrays for _ in copies]) | {PYTORCH: _rotating(peer, tensors)}
    flops = queries * keys * heads * size * (2 if causal else 4) * (3.5 if backward else 1)
    return Workload(rivals, PYTORCH, flops, nbytes, from_peer=lambda t: t.transpose(1, 2))


@functools.lru_cache(maxsize=1)
def _random_weight(depth: int, columns: int) -> np.ndarray:
    return normal(depth, columns, scale=0.02)


@functools.cache
def _int4_weight() -> pk.QuantizedArray:
    return pk.quantize(_random_weight(_DEPTH, _COLUMNS), "int4", group_size=128)


def _onnx_session(weight: pk.QuantizedArray) -> onnxruntime.InferenceSession:
    scales = np.asarray(weight.scales, np.float32).swapaxes(1, 2).reshape(_COLUMNS, -1)
    values = np.asarray(weight.dequantize()).T.reshape(_COLUMNS, -1, weight.group_size)
    codes = (np.rint(values / scales[..., None]) + 8).astype(np.uint8)
    constants = {"w": codes[..., 0::2] | codes[..., 1::2] << 4, "scales": scales.ravel()}
    sizes = {"K": _DEPTH, "N": _COLUMNS, "bits": 4, "block_size": weight.group_size}
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", accuracy_level=4, **sizes
    )
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, size])
        for name, size in (("x", _DEPTH), ("y", _COLUMNS))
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
    x, weight = normal(rows, _DEPTH), _int4_weight()
    copies = copies_of(weight.nbytes)
    ours = functools.partial(pk.matmul, input_format="int8")
    rivals = jax_rivals(ours, lambda x, w: x @ w.dequantize(), [(x, weight) for _ in copies])
    sessions = [(_onnx_session(weight),) for _ in copies]
    rivals[ONNX] = _rotating(lambda session: session.run(None, {"x": x}), sessions)
    # Plain JAX leaves the inputs as floats, and ONNX Runtime rounds them in its own way.
    return Workload(rivals, ONNX, 2 * rows * _DEPTH * _COLUMNS, weight.nbytes, 2e-2, "int8")


def matmul(
    rows: int, depth: int, columns: int, format: str = "float32", input_format: str | None = None
) -> Workload:
    """By a weight of any dtype or number format, beside plain JAX."""
    x, weight = normal(rows, depth), _random_weight(depth, columns)
    if "float" in format:
        x, weight, plain = x.astype(format), weight.astype(format), jnp.matmul
    else:
        weight, plain = pk.quantize(weight, format), lambda x, w: x @ w.dequantize()
    ours = functools.partial(pk.matmul, input_format=input_format)
    rivals = jax_rivals(ours, plain, [(x, weight) for _ in copies_of(weight.nbytes)])
    tolerance = 2e-2 if input_format or "16" in format else 1e-4
    flops = 2 * rows * depth * columns
    return Workload(rivals, PLAIN, flops, weight.nbytes, tolerance, input_format or "float32")


def gated_mlp(rows: int, features: int, hidden: int) -> Workload:
    shapes = (features, hidden), (features, hidden), (hidden, features)
    x, weights = normal(rows, features), [normal(*shape, scale=0.02) for shape in shapes]
    nbytes = 3 * weights[0].nbytes

    def plain(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return jax.nn.silu(x @ gate) * (x @ up) @ down

    rivals = jax_rivals(pk.gated_mlp, plain, [(x, *weights) for _ in copies_of(nbytes)])
    return Workload(rivals, PLAIN, 6 * rows * features * hidden, nbytes)


def float_matmul(dtype: str, rows: int, depth: int = _DEPTH, columns: int = _COLUMNS) -> Workload:
    x, weight = (normal(*shape).astype(dtype) for shape in ((rows, depth), (depth, columns)))
    copies, theirs = copies_of(weight.nbytes), getattr(torch, dtype)
    rivals = jax_rivals(pk.matmul, jnp.matmul, [(x, weight) for _ in copies])
    tensors = [
        [torch.tensor(a.astype(np.float32, order="C")).to(theirs) for a in (x, weight.T)]
        for _ in copies
    ]
    rivals[PYTORCH] = _rotating(torch.nn.functional.linear, tensors)
    sizes, tolerance = (2 * rows * weight.size, weight.nbytes), 1e-4 if dtype == "float32" else 1e-2
    return Workload(rivals, PYTORCH, *sizes, tolerance, dtype, from_peer=torch.Tensor.float)


def cross_entropy(tokens: int = 2048, depth: int = 576, vocabulary: int = 49152) -> Workload:
    labels = _random.integers(0, vocabulary, tokens)
    arrays = normal(tokens, depth), normal(depth, vocabulary, scale=0.05), labels, np.float32(1)

    def plain(x: Any, w: Any, labels: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

    peer = _torch_with_gradients(lambda x, w, y: torch.nn.functional.cross_entropy(x @ w, y), 2)
    rivals = jax_rivals(
        _with_gradients(pk.linear_cross_entropy, 2), _with_gradients(plain, 2), [arrays]
    )
    rivals[PYTORCH] = _rotating(peer, [list(map(torch.tensor, arrays))])
    return Workload(rivals, PYTORCH, 6 * tokens * depth * vocabulary, arrays[1].nbytes)


def mapped_loss(examples: int = 48, tokens: int = 64, vocabulary: int = 30_000) -> Workload:
    """The loss under `vmap`, beside the same work as one call."""
    labels = _random.integers(0, vocabulary, (examples, tokens))
    x, w = normal(examples, tokens, 256), normal(256, vocabulary, scale=0.05)

    def plain(x: Any, w: Any, labels: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

    def mapped(*arrays: Any) -> Any:
        return jax.vmap(pk.linear_cross_entropy, (0, None, 0))(*arrays).mean()

    def rivals(ours: Any) -> dict[str, Any]:
        inputs = [(x, w, labels, np.float32(1))]
        return jax_rivals(_with_gradients(ours, 2), _with_gradients(plain, 2), inputs)

    found = rivals(mapped) | {"unmapped": rivals(pk.linear_cross_entropy)[OURS]}
    return Workload(found, "unmapped", 6 * x.size * vocabulary, w.nbytes)


def ragged_dot(
    rows: int = 2048, depth: int = 1024, columns: int = 512, experts: int = 32
) -> Workload:
    sizes = _random.multinomial(rows, np.full(experts, 1 / experts))
    lhs, rhs = normal(rows, depth), normal(experts, depth, columns)
    copies = copies_of(rhs.nbytes)

    def loop(lhs: Any, rhs: Any) -> Any:
        return torch.cat([x @ w for x, w in zip(lhs.split(sizes.tolist()), rhs, strict=True)])

    rivals = jax_rivals(pk.ragged_dot, jax.lax.ragged_dot, [(lhs, rhs, sizes) for _ in copies])
    rivals[PYTORCH] = _rotating(loop, [(torch.tensor(lhs), torch.tensor(rhs)) for _ in copies])
    return Workload(rivals, PYTORCH, 2 * rows * depth * columns, lhs.nbytes + rhs.nbytes)


def rms_norm(rows: int = 4096, features: int = 4096, backward: bool = True) -> Workload:
    arrays = normal(rows, features), normal(features), normal(rows, features)

    def plain(x: Any, scale: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * scale

    if backward:
        rivals = jax_rivals(_with_gradients(pk.rms_norm, 2), _with_gradients(plain, 2), [arrays])
    else:
        rivals = jax_rivals(pk.rms_norm, plain, [arrays[:2]])
    passes = 2 if backward else 1
    return Workload(rivals, PLAIN, 5 * passes * rows * features, passes * arrays[0].nbytes)


def gated_delta_rule(tokens: int = 2048, backward: bool = False) -> Workload:
    """At Qwen3-Next's sizes, beside the chunked form that Transformers runs on a CPU."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    key_heads, heads, size = 16, 32, 128
    query, key = (normal(1, tokens, key_heads, size, scale=size**-0.5) for _ in "qk")
    log_decay, beta = _random.random((2, 1, tokens, heads), np.float32)
    arrays = [query, key, normal(1, tokens, heads, size), -log_decay / 8, beta]

    def plain(*arrays: Any) -> Any:
        def step(state: Any, token: Any) -> Any:
            query, key, value, log_decay, beta = token
            query, key = (x.repeat(heads // key_heads, 0)[..., None] for x in (query, key))
            state *= jnp.exp(log_decay)[:, None, None]
            state += key * (beta[:, None] * (value - (key * state).sum(1)))[:, None]
            return state, (query * state).sum(1) * size**-0.5

        # Without the runs, its gradient would keep a state for every token.
        run = jax.checkpoint(functools.partial(jax.lax.scan, step))
        runs = [array.reshape(-1, 32, *array.shape[2:]) for array in arrays]
        return jax.lax.scan(run, jnp.zeros((heads, size, size)), runs)[1].reshape(arrays[2].shape)

    def first(function: Any) -> Any:
        return lambda *arrays: function(*arrays)[0]

    ours, theirs, peer = first(pk.gated_delta_rule), plain, first(torch_chunk_gated_delta_rule)
    if backward:
        arrays.append(normal(*arrays[2].shape))
        ours, theirs = _with_gradients(ours, 5), _with_gradients(theirs, 5)
        peer = _torch_with_gradients(peer, 5)
    rivals = jax_rivals(ours, theirs, [arrays])
    rivals[PYTORCH] = _rotating(peer, [list(map(torch.tensor, arrays))])
    flops = 6 * tokens * heads * size * size * (3 if backward else 1)
    return Workload(rivals, PYTORCH, flops, sum(array.nbytes for array in arrays))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "causal attention": functools.partial(attention, 2048, 2048, 16, 4, 64),
    "causal attention and gradients": functools.partial(attention, 2048, 2048, 16, 4, 64, True),
    "decode attention": functools.partial(attention, 1, 8192, 32, 8, 128),
    "int4 matmul, 1 row": functools.partial(int4_matmul, 1),
    "int4 matmul, 16 rows": functools.partial(int4_matmul, 16),
    "int4 matmul, 256 rows": functools.partial(int4_matmul, 256),
    "bfloat16 matmul, 1 row": functools.partial(float_matmul, "bfloat16", 1),
    "bfloat16 matmul, 640 rows": functools.partial(float_matmul, "bfloat16", 640),
    "bfloat16 matmul, 2,048 rows": functools.partial(float_matmul, "bfloat16", 2048, 2048, 2048),
    "float32 matmul, 2,048 rows": functools.partial(float_matmul, "float32", 2048, 2048, 2048),
    "loss and gradients": cross_entropy,
    "vmapped loss and gradients": mapped_loss,
    "ragged_dot": ragged_dot,
    "RMSNorm and gradients": rms_norm,
    "gated_delta_rule, 2,048 tokens": gated_delta_rule,
    "gated_delta_rule and gradients": functools.partial(gated_delta_rule, backward=True),
}
