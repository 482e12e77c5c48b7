"""The calls that accelerator.py times, each with the same work in plain JAX and in PyTorch."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import portakern as pk
from portakern._ops.paged.probes import probes as paged_probes
from portakern._trials.probe import Floats, GroupSizes, Integers, Model, Probe
from portakern.extend import unpack, untile

PLAIN, CUDNN, PYTORCH = "plain JAX", "jax.nn with cuDNN", "PyTorch"
TOKAMAX, HUMMING = "Tokamax", "Humming"
PEERS = (PLAIN, CUDNN, PYTORCH, TOKAMAX, HUMMING)
# A short call is repeated on this many copies in one program, so that neither the cost of a launch
# nor a cache that holds the weight decides its time.
_COPIES = 16
_EXPERTS = 8


@dataclasses.dataclass(frozen=True)
class InPytorch:
    """`function` takes the module, then the arguments as tensors.

    `tensor_of` makes its form of a quantized weight, before the clock starts.
    """

    function: Callable[..., Any]
    tensor_of: Callable[[Any, pk.QuantizedArray], Any] | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    """A peer is a JAX function, or one in PyTorch."""

    probe: Probe
    peers: dict[str, Callable[..., Any] | InPytorch] = dataclasses.field(default_factory=dict)
    copies: int = 1


def _tokamax(name: str, **options: Any) -> dict[str, Any]:
    if not importlib.util.find_spec("tokamax"):
        return {}
    return {
        TOKAMAX: functools.partial(getattr(importlib.import_module("tokamax"), name), **options)
    }


def attention(
    model: Model, dtype: str, trained: int = 0, decode: bool = False, cap: Any = None
) -> Workload:
    size, batch = model.width // model.heads, 8 if decode else 2
    query = Floats((batch, 1 if decode else model.context, model.heads, size), dtype)
    key = Floats((batch, model.context, model.key_heads, size), dtype)
    ours = functools.partial(pk.dot_product_attention, is_causal=not decode, logits_soft_cap=cap)
    probe = Probe("dot_product_attention", ours, (query, key, key), trained)
    peers = _tokamax("dot_product_attention", is_causal=not decode, logits_soft_cap=cap)
    if not cap:  # The others have none.
        plain = functools.partial(jax.nn.dot_product_attention, is_causal=not decode)
        peers |= {PLAIN: plain, CUDNN: functools.partial(plain, implementation="cudnn")}
        peers[PYTORCH] = InPytorch(functools.partial(_pytorch_attention, is_causal=not decode))
    return Workload(probe, peers, _COPIES // 4 if decode else 1)


def paged_prompt(model: Model, dtype: str) -> Workload:
    *_, longest = paged_probes(model, dtype)
    return Workload(longest)


def padded_attention(model: Model, dtype: str) -> Workload:
    """An encoder's batch, whose sequences fill from a quarter of the length to all of it."""
    size, length = model.width // model.heads, model.context // 2
    query = Floats((4, length, model.heads, size), dtype)
    key = Floats((4, length, model.key_heads, size), dtype)

    def mask(key: jax.Array) -> jax.Array:
        return (4 * jnp.arange(length) < length * jnp.arange(1, 5)[:, None])[:, None, None]

    def plain(query: Any, key: Any, value: Any, mask: Any, implementation: Any = None) -> Any:
        whole = jnp.broadcast_to(mask, (4, 1, length, length))  # as cuDNN's binding needs
        return jax.nn.dot_product_attention(
            query, key, value, mask=whole, implementation=implementation
        )

    def ours(query: Any, key: Any, value: Any, mask: Any, implementation: Any = None) -> Any:
        return pk.dot_product_attention(query, key, value, mask=mask, implementation=implementation)

    probe = Probe("dot_product_attention", ours, (query, key, key, mask), 3)
    peers = {PLAIN: plain, CUDNN: functools.partial(plain, implementation="cudnn")}
    return Workload(probe, peers | {PYTORCH: InPytorch(_pytorch_attention)})


def _pytorch_attention(torch: Any, query: Any, key: Any, value: Any, *mask: Any, **how: Any) -> Any:
    arrays = (array.transpose(1, 2) for array in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*arrays, *mask, enable_gqa=True, **how).transpose(1, 2)


def matmul(model: Model, dtype: str, weight: str | None, rows: int, trained: int = 0) -> Workload:
    """A weight of None is in `dtype`. `rows` is -1 for a prompt."""
    x = Floats((model.rows[-1] if rows < 0 else rows, model.width), dtype)
    w = Floats((model.width, model.hidden), weight or dtype, model.width)
    probe, copies = Probe("matmul", pk.matmul, (x, w), trained), 1 if rows < 0 else _COPIES
    if weight is None:
        return Workload(
            probe, {PLAIN: jnp.matmul, PYTORCH: InPytorch(lambda _, x, w: x @ w)}, copies
        )
    peers: dict[str, Any] = {PLAIN: lambda x, w: x @ w.dequantize(x.dtype)}
    if weight == "int4" and dtype == "bfloat16" and not trained:
        peers[PYTORCH] = InPytorch(_pytorch_int4, _packed_for_pytorch)
        if importlib.util.find_spec("humming") and pk.device.get_device() == "cuda":
            peers[HUMMING] = InPytorch(lambda _, x, layer: layer(x), _humming_layer)
    return Workload(probe, peers, copies)


def _humming_layer(torch: Any, w: pk.QuantizedArray) -> Any:
    from humming import layer, ops

    config = {"dtype": "uint4", "group_size": w.group_size}
    made = layer.HummingLayer(*w.shape[::-1], config, torch_dtype=torch.bfloat16).cuda()
    codes, scales = (torch.from_dlpack(untile(a).T) for a in (unpack(w.codes, 4), w.scales))
    weight = ops.pack_weight(codes.int().contiguous(), 4)
    made.load_from_tensors({"weight": weight, "weight_scale": scales.bfloat16()})
    made.transform()
    return made


def _packed_for_pytorch(torch: Any, w: pk.QuantizedArray) -> tuple[Any, int, Any]:
    """Its code `c` stands for `(c - 8) * scale + offset`, as ours does."""
    codes = torch.from_dlpack(untile(unpack(w.codes, 4)).T).contiguous()
    scales = torch.from_dlpack(untile(w.scales))
    if codes.is_cuda:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        packed = torch._convert_weight_to_int4pack(pairs, 8)
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    return packed, w.group_size, torch.stack([scales, torch.zeros_like(scales)], -1)


def _pytorch_int4(torch: Any, x: Any, w: tuple[Any, int, Any]) -> Any:
    return (torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu)(x, *w)


def eight_bit_matmul(model: Model, dtype: str, format: str) -> Workload:
    """A prompt and a weight that are both in `format`, with a scale a token and a column."""
    floats = Floats((model.width, model.hidden), "float32", model.width)
    makers = (
        Floats((model.rows[-1], model.width), dtype),
        lambda key: pk.quantize(floats(key), format, group_size="channel"),
    )
    return Workload(Probe("matmul", functools.partial(pk.matmul, input_format=format), makers))


def gated_mlp(model: Model, dtype: str) -> Workload:
    up = Floats((model.width, model.hidden), "int4", model.width)
    down = Floats((model.hidden, model.width), "int4", model.hidden)
    probe = Probe("gated_mlp", pk.gated_mlp, (Floats((1, model.width), dtype), up, up, down))
    return Workload(probe, {}, _COPIES // 4)


def ragged_dot(
    model: Model, dtype: str, weight: str | None = None, rows: int = -1, trained: int = 0
) -> Workload:
    copies, rows = (1, model.rows[-1]) if rows < 0 else (_COPIES // 4, rows)
    rhs = Floats((_EXPERTS, model.width, model.hidden), weight or dtype, model.width)
    makers = Floats((rows, model.width), dtype), rhs, GroupSizes(rows, _EXPERTS)

    def loop(torch: Any, lhs: Any, rhs: Any, sizes: Any) -> Any:
        return torch.cat([x @ w for x, w in zip(lhs.split(sizes.tolist()), rhs, strict=True)])

    probe = Probe("ragged_dot", pk.ragged_dot, makers, trained)
    if weight:
        return Workload(probe, {}, copies)
    return Workload(
        probe, {PLAIN: jax.lax.ragged_dot, PYTORCH: InPytorch(loop), **_tokamax("ragged_dot")}
    )


def loss(model: Model, dtype: str) -> Workload:
    rows = model.rows[-1]
    head = Floats((model.width, model.vocabulary), dtype, model.width)
    makers = Floats((rows, model.width), dtype), head, Integers(rows, model.vocabulary)

    def plain(x: Any, w: Any, labels: Any) -> Any:
        logits = jnp.dot(x, w, preferred_element_type=jnp.float32)
        return -jax.nn.log_softmax(logits)[jnp.arange(rows), labels].mean().astype(x.dtype)

    def pytorch(torch: Any, x: Any, w: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy((x @ w).float(), labels.long()).to(x.dtype)

    probe = Probe("linear_cross_entropy", pk.linear_cross_entropy, makers, 2)
    return Workload(probe, {PLAIN: plain, PYTORCH: InPytorch(pytorch)})


def _with(function: Callable[..., Workload], **arguments: Any) -> Callable[[Model, str], Workload]:
    return functools.partial(function, **arguments)


# These show whether the kernels meet their aims, so they run before the time can run out.
FIRST = {
    "bfloat16 matmul, 1 row": _with(matmul, weight=None, rows=1),
    "int4 matmul, 1 row": _with(matmul, weight="int4", rows=1),
    "decode attention": _with(attention, decode=True),
    "causal attention": attention,
    "causal attention and gradients": _with(attention, trained=3),
}
OTHERS = {
    "padded attention and gradients": padded_attention,
    "bfloat16 matmul, a prompt": _with(matmul, weight=None, rows=-1),
    "int4 matmul, a prompt": _with(matmul, weight="int4", rows=-1),
    "int8 by int8 matmul, a prompt": _with(eight_bit_matmul, format="int8"),
    "fp8 by fp8 matmul, a prompt": _with(eight_bit_matmul, format="fp8"),
    "int4 matmul and the input's gradient": _with(matmul, weight="int4", rows=-1, trained=1),
    **{f"int4 matmul, {n} rows": _with(matmul, weight="int4", rows=n) for n in (16, 64, 256)},
    "paged attention, a prompt": paged_prompt,
    "int4 gated_mlp, 1 row": gated_mlp,
    **{f"{w} matmul, 1 row": _with(matmul, weight=w, rows=1) for w in ("int8", "fp8", "nf4")},
    "int4 ragged_dot, 2 rows": _with(ragged_dot, weight="int4", rows=2),
    "int4 ragged_dot, a prompt": _with(ragged_dot, weight="int4"),
    "capped attention and gradients": _with(attention, trained=3, cap=30.0),
    "ragged_dot and gradients": _with(ragged_dot, trained=2),
    "loss and gradients": loss,
}
