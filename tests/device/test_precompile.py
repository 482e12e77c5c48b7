import functools
import io
import os
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device.support import compilations
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from portakern import device
from portakern._precompile import padding, precompile

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

W = np.arange(12, dtype=np.float32).reshape(3, 4)
scale = jax.make_user_context(default_value=1)


def rows(size):
    return np.arange(3 * size, dtype=np.float32).reshape(size, 3)


def linear(x, w):
    return x @ w


def test_listed_sizes_compile_at_load_and_never_again():
    with compilations() as compiled:
        ready = precompile(linear, rows(5), W, batch_sizes=(8, 1, 2, 8))
        assert (len(compiled), ready.compiled_sizes) == (3, (1, 2, 8))
        for size in (1, 2, 8):
            for x in (rows(size), jax.device_put(rows(size), device.resolve())):
                np.testing.assert_array_equal(ready(x, jax.device_put(W)), rows(size) @ W)
        assert len(compiled) == 3
        np.testing.assert_array_equal(ready(rows(3), W), rows(3) @ W)
        assert (len(compiled), ready.compiled_sizes) == (4, (1, 2, 3, 8))


def test_loading_compiles_in_parallel(monkeypatch):
    both, compile_lowered = threading.Barrier(2, timeout=60), jax.stages.Lowered.compile

    def meet_and_compile(*arguments):
        both.wait()
        return compile_lowered(*arguments)

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(jax.stages.Lowered, "compile", meet_and_compile)
    assert precompile(linear, rows(1), W, batch_sizes=[1, 2]).compiled_sizes == (1, 2)


def test_lazy_sizes_compile_once_however_many_threads_ask():
    together = threading.Barrier(6)

    def call(_):
        together.wait()
        return ready(rows(2), W)

    with compilations() as compiled, ThreadPoolExecutor(6) as pool:
        ready = precompile(linear, rows(1), W, batch_sizes=[1, 2], on_load=False)
        assert (compiled, ready.compiled_sizes) == ([], ())
        results = list(pool.map(call, range(6)))
    assert (len(compiled), ready.compiled_sizes) == (1, (2,))
    np.testing.assert_array_equal(results, [rows(2) @ W] * 6)


@pytest.mark.parametrize("sizes", [[4], [1, 4]])
def test_padding_compiles_nothing_and_cuts_only_batch_axes(sizes):
    @jax.jit
    def model(w, batch):
        y = batch["x"] @ w + batch["bias"][:, None]
        return {"y": y, "transposed": y.T, "as_long_as_the_batch": w.T}

    def batch(size):
        return {"x": rows(size), "bias": jax.device_put(np.ones(size, np.float32))}

    ready = precompile(model, W, batch(1), batch_sizes=sizes, batch_argnums=1, pad=True)
    with compilations() as compiled:
        result = ready(W, batch(3))
    assert (compiled, ready.compiled_sizes) == ([], tuple(sizes))
    assert isinstance(result["y"], jax.Array)
    np.testing.assert_array_equal(result["y"], rows(3) @ W + 1)
    np.testing.assert_array_equal(result["transposed"], (rows(3) @ W + 1).T)
    np.testing.assert_array_equal(result["as_long_as_the_batch"], W.T)
    assert [len(ready(W, batch(size))["y"]) for size in (0, 5)] == [0, 5]
    assert ready.compiled_sizes == (0, *sizes, 5)


def test_padding_takes_random_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    ready = precompile(lambda keys: keys, keys, batch_sizes=[4], pad=True)
    np.testing.assert_array_equal(*map(jax.random.key_data, (ready(keys), keys)))


def test_padding_objects_to_results_that_it_cannot_cut():
    with pytest.raises(ValueError, match=r"could change result\[1\] .* `reduce_sum` may combine"):
        precompile(lambda x: (x, x.mean()), rows(1), batch_sizes=[4], pad=True)
    ready = precompile(jnp.ravel, rows(1), batch_sizes=[4], pad=True, on_load=False)
    with pytest.raises(ValueError, match=r"cannot cut .* \(12,\) at batch size 4"):
        ready(rows(3))
    assert ready.compiled_sizes == ()


@pytest.mark.parametrize("through_host", [True, False])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments(axis_type, through_host, monkeypatch):
    monkeypatch.setattr(padding, "_is_host_readable", lambda _: through_host)
    mesh = Mesh(jax.devices("cpu"), ("x",), axis_types=(axis_type,))
    split, whole = (NamedSharding(mesh, PartitionSpec(*spec)) for spec in (["x"], []))
    x, w = jax.device_put(rows(8), split), jax.device_put(W, whole)
    ready = precompile(linear, x, w, batch_sizes=[8], pad=True)
    assert ready(x, w).sharding.is_equivalent_to(split, 2)
    for given in (jax.device_put(rows(4), split), jax.device_put(rows(5), whole), rows(3)):
        np.testing.assert_array_equal(ready(given, w), rows(len(given)) @ W)
    with pytest.raises(ValueError, match=r"Batch size 6 cannot be split evenly as examples\[0\]"):
        precompile(linear, x, w, batch_sizes=[6], on_load=False)


def test_a_decode_step_stays_on_its_device_and_donates_its_cache():
    def step(weights, cache, tokens, position):
        return cache.at[:, position].set(tokens * sum(weights)), tokens + 1

    last = make_single_device_sharding(jax.devices("cpu")[3])
    weights = jax.device_put([np.float32(1)] * 20, last)
    cache = jax.device_put(np.zeros((2, 8), np.float32), last, may_alias=False)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=last), (weights, cache)
    )
    tokens = np.ones(2, np.int32)
    before = jax.live_arrays("cpu")
    ready = precompile(
        step, *shapes, tokens, 0, batch_sizes=[2], batch_argnums=(1, -2), donate_argnums=1, pad=True
    )
    with jax.transfer_guard_device_to_device("disallow_explicit"), compilations() as compiled:
        new_cache, new_tokens = ready(weights, cache, tokens, 0)
        assert cache.is_deleted()
        new_cache, _ = ready(weights, new_cache, new_tokens, np.int32(1))
        padded, _ = ready(weights, np.zeros((1, 8), np.float32), tokens[:1], 0)
    assert not compiled
    assert (np.asarray(new_cache)[0, :3].tolist(), padded.shape) == ([20, 40, 0], (1, 8))
    made = [x for x in jax.live_arrays("cpu") if not any(x is old for old in before)]
    assert {x.sharding for x in made} == {last}


def test_an_example_names_the_device_even_if_unused_or_never_placed():
    with jax.default_device(device.resolve("cpu:2")):
        x = jax.device_put(rows(1))
    ready = precompile(lambda x: jnp.zeros(len(x)), x, batch_sizes=[1])
    assert ready(x).device is device.resolve("cpu:2")
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_a_call_walks_no_unbatched_leaves_in_python():
    def python_calls(count, size):
        weights = jax.device_put([np.float32(1)] * count)
        ready = precompile(lambda x, w: x + w[0], rows(1), weights, batch_sizes=[2], pad=True)
        x, calls = jax.device_put(rows(size)), []
        ready(x, weights)
        sys.setprofile(lambda frame, event, _: calls.append(event))
        ready(x, weights)
        sys.setprofile(None)
        return len(calls)

    assert python_calls(200, size=2) < 25
    assert python_calls(200, size=1) < python_calls(1, size=1) + 100


def test_flax_modules_and_state():
    model = nnx.Linear(3, 4, rngs=nnx.Rngs(0), kernel_init=lambda *_: jnp.asarray(W))
    graph, state = nnx.split(model)
    for fn, held in ((lambda x, s: nnx.merge(graph, s)(x), state), (lambda x, m: m(x), model)):
        ready = precompile(fn, rows(1), held, batch_sizes=[2])
        doubled = jax.tree.map(lambda x: 2 * np.asarray(x), held)
        with compilations() as compiled:
            np.testing.assert_array_equal(ready(rows(2), doubled), 2 * rows(2) @ W)
        assert not compiled


def test_each_context_has_its_own_programs_as_in_jit():
    with scale(2):
        ready = precompile(lambda x: x * scale.value, np.ones(1, np.int32), batch_sizes=[1, 2])
    x = np.ones(1, np.int32)
    with compilations() as compiled:
        for _ in range(2):
            with scale(2):
                assert (ready(x).tolist(), ready.compiled_sizes) == ([2], (1, 2))
            assert (ready(x).tolist(), ready.compiled_sizes) == ([1], (1,))
    assert len(compiled) == 1


def test_programs_outlive_a_setting_that_a_later_import_defines():
    x = np.ones(1, np.int32)
    ready = precompile(lambda x: x * scale.value, x, batch_sizes=[1, 2])
    with scale(3):
        ready(x)
    later = jax.make_user_context(default_value="default")
    with later("other"):
        assert ready.compiled_sizes == ()
    with compilations() as compiled:
        assert (ready(x).tolist(), ready.compiled_sizes) == ([1], (1, 2))
        with scale(3):
            assert ready(x).tolist() == [3]
    assert not compiled


def test_loading_follows_the_callers_precision():
    with jax.enable_x64(True):
        ready = precompile(lambda x: x + 1e-12, np.ones(1), batch_sizes=[1])
        assert ready(np.ones(1)).tolist() == [1 + 1e-12]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_transformations_trace_the_function_itself(size):
    ready = precompile(linear, rows(1), W, batch_sizes=[2], pad=True)
    np.testing.assert_array_equal(jax.jit(ready)(rows(size), W), rows(size) @ W)
    gradient = jax.grad(lambda w: ready(rows(size), w).sum())(W)
    np.testing.assert_array_equal(gradient, rows(size).T @ np.ones((size, 4)))
    assert ready.compiled_sizes == (2,)


def test_the_persistent_cache_is_written_read_and_left_as_it_was(tmp_path):
    events, before = [], jax.config.jax_compilation_cache_dir

    def listen(event, **details):
        events.append(event)

    build = functools.partial(precompile, linear, rows(1), W, batch_sizes=[1, 2])
    build(cache_dir=tmp_path / "programs")
    assert len(list((tmp_path / "programs").glob("*-cache"))) == 2
    jax.monitoring.register_event_listener(listen)
    try:
        result = build(cache_dir=tmp_path / "programs", on_load=False)(rows(2), W)
    finally:
        jax.monitoring.unregister_event_listener(listen)
    np.testing.assert_array_equal(result, rows(2) @ W)
    assert events.count("/jax/compilation_cache/cache_hits") == 1
    assert jax.config.jax_compilation_cache_dir == before


@pytest.mark.parametrize("cause", ["free memory", "the compiler"])
def test_short_memory_stops_loading_and_warns_once(cause, monkeypatch):
    compile_lowered = jax.stages.Lowered.compile

    def run_out(lowered, options):
        if lowered.args_info[0][0].shape[0] > 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return compile_lowered(lowered, options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 1)
        if cause == "free memory":  # Enough to start, but not to run the first program as well.
            patch.setattr(device, "get_memory_info", lambda _: (100, 2000))
        else:
            patch.setattr(jax.stages.Lowered, "compile", run_out)
        with pytest.warns(RuntimeWarning, match=r"short, so batch sizes \[2, 4\]") as caught:
            ready = precompile(linear, rows(1), W, batch_sizes=[1, 2, 4])
    assert (len(caught), ready.compiled_sizes) == (1, (1,))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(ready(rows(4), W), rows(4) @ W)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_progress_bar_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    precompile(linear, rows(1), W, batch_sizes=[1, 2], cuda_graphs=True)
    shown = stream.getvalue()
    assert ("Compiling linear" in shown and "2/2" in shown) if is_terminal else not shown


@pytest.mark.parametrize(
    ("examples", "options", "error", "message"),
    [
        ((W, W), {"batch_sizes": 8}, TypeError, "batch_sizes must be .* Got 8"),
        ((W, W), {"batch_sizes": [1.5]}, TypeError, "batch_sizes must be"),
        ((W, W), {"batch_sizes": []}, ValueError, "batch_sizes must be"),
        ((W, W), {"batch_sizes": [0, 1]}, ValueError, "batch_sizes must be"),
        ((W, W), {"batch_argnums": 2}, ValueError, "batch_argnums is 2, but there are 2"),
        ((W, W), {"batch_argnums": ()}, ValueError, "batch_argnums must name"),
        ((W, W), {"donate_argnums": "w"}, TypeError, "donate_argnums must be"),
        ((W, W), {"pad": 4}, TypeError, "pad must be True or False. Got 4"),
        ((W, W), {"cache_dir": __file__}, ValueError, "cache_dir must be a folder"),
        ((), {}, ValueError, "there are 0 examples"),
        (({"n": 1}, W), {}, ValueError, r"examples\[0\]\['n'\] is a scalar"),
        ((W, "relu"), {}, TypeError, r"examples\[1\] must be an array.*functools.partial"),
    ],
)
def test_bad_arguments_are_named(examples, options, error, message):
    with pytest.raises(error, match=message):
        precompile(linear, *examples, **{"batch_sizes": [1]} | options)


@pytest.mark.parametrize("pad", [True, False])
def test_bad_calls_are_named_and_compile_nothing(pad):
    ready = precompile(jnp.add, rows(1), rows(1), batch_sizes=[4], batch_argnums=(0, 1), pad=pad)
    for size in (3, 4):
        with pytest.raises(TypeError, match="Expected 2 arguments"):
            ready(rows(size))
        with pytest.raises(ValueError, match=r"args\[1\] has batch size 2, but args\[0\] has"):
            ready(rows(size), rows(2))
        with pytest.raises(TypeError, match=r"args\[1\] has shape .* precompiled for \(batch, 3\)"):
            ready(rows(size), np.ones((size, 5), np.float32))
        with pytest.raises(TypeError, match=r"args\[0\] is .* but its example is"):
            ready([rows(size)], rows(size))
    with pytest.raises(TypeError, match="int32"):
        ready(rows(4), rows(4).astype(np.int32))
    assert ready.compiled_sizes == (4,)
