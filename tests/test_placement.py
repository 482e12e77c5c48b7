"""With the inputs or `device=` on the last device, nothing touches another.

The layers have the same tests in tests/layers, and `precompile` in tests/device.
"""

import contextlib
import gc

import jax
import numpy as np
import pytest
from jax._src import compiler
from jax._src.interpreters import pxla
from models.checkpoints import FIXTURES, QUANTIZED

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")

LAST = 3
LABELS = np.ones((2, 3, 2), int)


@contextlib.contextmanager
def only_the_last_device(monkeypatch):
    """Watches every program that is compiled and every array that is sent, however short-lived."""
    touched = set()
    compile_program, send = compiler.compile_or_get_cached, pxla.batched_device_put

    def watch_compile(backend, computation, devices, *args, **kwargs):
        touched.update(devices.flat)
        return compile_program(backend, computation, devices, *args, **kwargs)

    def watch_send(aval, sharding, *args, **kwargs):
        touched.update(sharding.device_set)
        return send(aval, sharding, *args, **kwargs)

    monkeypatch.setattr(compiler, "compile_or_get_cached", watch_compile)
    monkeypatch.setattr(pxla, "batched_device_put", watch_send)
    gc.collect()
    before = jax.live_arrays()
    known = set(map(id, before))
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        yield
    touched.update(d for a in jax.live_arrays() if id(a) not in known for d in a.devices())
    assert touched == {jax.devices()[LAST]}


@pytest.fixture(scope="module", autouse=True)
def _nothing_is_compiled_yet():
    jax.clear_caches()


def test_the_watch_sees_a_short_lived_array(monkeypatch):
    x = jax.device_put(np.ones(11), jax.devices()[LAST])
    with pytest.raises(AssertionError), only_the_last_device(monkeypatch):
        _ = x + np.asarray(jax.numpy.arange(11))


def ones(*shape):
    return np.ones(shape, np.float32)


# Only x is on the device. All else is host data, which must go straight there.
CALLS = {
    "dot_product_attention": lambda x, key: pk.dot_product_attention(
        x, x, ones(2, 3, 2, 8), ones(3, 3), [[True] * 3] * 3, is_causal=True, query_offset=1,
        query_seq_lengths=[3, 2], key_value_seq_lengths=[2, 3], local_window_size=1, sinks=ones(2),
        segment_ids=np.zeros((2, 3), int), dropout_rate=0.5, dropout_key=key, return_residual=True,
    ),
    "rms_norm": lambda x, _: pk.rms_norm(x, ones(8)),
    "layer_norm": lambda x, _: pk.layer_norm(x, ones(8), ones(8)),
    "rope": lambda x, _: pk.rope(x, [0, 1, 2], scaling={"rope_type": "linear", "factor": 2}),
    "matmul": lambda x, _: pk.matmul(x, ones(8, 5), input_format="int8"),
    "gated_mlp": lambda x, _: pk.gated_mlp(x, ones(8, 5), ones(8, 5), ones(5, 8)),
    "ragged_dot": lambda x, _: pk.ragged_dot(jax.lax.reshape(x, (12, 8)), ones(2, 8, 5), [5, 6]),
    "linear_cross_entropy": lambda x, _: pk.linear_cross_entropy(x, ones(8, 5), LABELS),
    "depthwise_conv": lambda x, _: pk.depthwise_conv(x, ones(2, 2, 8)),
    "group_norm": lambda x, _: pk.group_norm(x, 2, ones(8)),
    "linear_scan": lambda x, _: pk.linear_scan(0.5, x, state=ones(2, 2, 8)),
    "selective_scan": lambda x, _: pk.selective_scan(
        jax.lax.reshape(x, (2, 3, 16)), ones(2, 3, 16), -ones(16, 4), ones(2, 3, 4), ones(2, 3, 4),
        lengths=[3, 1],
    ),
    "hadamard": lambda x, _: pk.hadamard(x, 4),
    "gated_delta_rule": lambda x, _: pk.gated_delta_rule(
        x, x, x, -ones(2, 3, 2), ones(2, 3, 2), lengths=[3, 1]
    ),
    "write_cache": lambda x, _: pk.write_cache(
        pk.PagedCache(x, x), ones(1, 2, 8), ones(1, 2, 8), [[1]], [2], [1]
    ),
    "paged_attention": lambda x, _: pk.paged_attention(
        ones(1, 2, 8), pk.PagedCache(x, x), [[1]], [2], sinks=ones(2)
    ),
    "quantize": lambda x, _: pk.quantize(x, "int4").dequantize(),
    "accelerate": lambda x, _: pk.accelerate(lambda x, w: x @ w)(x, ones(8, 5)),
    "quantize_weights": lambda x, _: pk.quantize_weights(
        lambda w, rows: jax.numpy.einsum("bk,hnmk->bhnm", rows, w), x, ones(1, 8), format="int8"
    ),
    "explain": lambda x, _: (pk.explain(pk.rms_norm, x) and None, jax.lax.neg(x)),
}  # fmt: skip


def test_every_public_function_is_listed():
    functions = {name for name in pk.__all__ if name.islower()}
    others = {"assume_chips", "device", "op", "precompile", "register", "restore_unlabelled", "use"}
    assert functions - CALLS.keys() == others


@pytest.mark.parametrize(
    ("name", "kernel"), [(name, kernel) for name in CALLS for kernel in ("native", "xla")]
)
def test_ops(name, kernel, monkeypatch):
    x, key = jax.device_put((ones(2, 3, 2, 8), jax.random.key(0)), jax.devices()[LAST])
    with pk.use(kernel), only_the_last_device(monkeypatch):
        result = CALLS[name](x, key)
    assert all(leaf.devices() == x.devices() for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"quantize": "int4", "input_format": "int8"}),
        ("qwen3_moe", {"dtype": "float32"}),
        pytest.param("deepseek_v3", {}, marks=pytest.mark.thorough),
        pytest.param("qwen3_next", {}, marks=pytest.mark.thorough),
    ],
)
def test_models(family, options, monkeypatch):
    tokens, key = np.ones((2, 40), int), jax.device_put(jax.random.key(0), jax.devices()[LAST])
    with only_the_last_device(monkeypatch):
        model = pk.models.load(FIXTURES / family, device=f"cpu:{LAST}", **options)
        pk.models.load_tokenizer(FIXTURES / "llama").encode_chat("hi")
        settings = {"max_new_tokens": 3, "prompt_lengths": [40, 2], "temperature": 1, "key": key}
        unfinished = pk.models.stream(model, tokens, **settings)
        results = [model(tokens), model.loss(tokens, tokens), next(unfinished)]
        results.append(pk.models.generate(model, tokens, **settings))
        results.append(pk.models.score(model, tokens, prompt_lengths=[40, 2]))
        engine = pk.models.Engine(model, cache_tokens=64)
        engine.add([1], max_new_tokens=1, temperature=1, key=key)
        assert engine.step()
    assert all(leaf.devices() == key.devices() for leaf in jax.tree.leaves((model, results)))


def test_encoders_and_adapters(monkeypatch):
    tokens, device = np.ones((2, 4), int), f"cpu:{LAST}"
    adapter = FIXTURES.parent / "adapters" / "bert-classes"
    with only_the_last_device(monkeypatch):
        text = pk.models.load(FIXTURES / "bert-classes", device=device, adapter=adapter)
        image, speech = (pk.models.load(FIXTURES / x, device=device) for x in ("vit", "whisper"))
        results = [text(tokens, tokens), pk.models.embed(text, tokens), image(ones(1, 9, 14, 2))]
        results.append(
            pk.models.generate(speech, tokens, max_new_tokens=2, features=ones(2, 18, 7))
        )
    assert all(leaf.devices() == {jax.devices()[LAST]} for leaf in jax.tree.leaves(results))


def test_importing_and_saving(monkeypatch, tmp_path):
    device, folder = f"cpu:{LAST}", QUANTIZED / "gptq_act_order"
    gguf = FIXTURES.parent / "fixtures_gguf" / "llama.gguf"
    with only_the_last_device(monkeypatch):
        pk.models.save(model := pk.models.load(folder, device=device), tmp_path / "saved")
        results = [
            model,
            pk.models.load(tmp_path / "saved", device=device),
            pk.models.load(gguf, device=device),
            pk.models.load_gguf_weight(gguf, "blk.0.ffn_up.weight", device=device),
            w := pk.models.import_weight(folder, layer="model.layers.0.mlp.up_proj", device=device),
            pk.matmul(ones(2, 64), w),
        ]
    assert all(leaf.devices() == {jax.devices()[LAST]} for leaf in jax.tree.leaves(results))
