import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from device.support import install_plugin, run_python
from flax import nnx
from models import gguf_files
from models.checkpoints import (
    FAMILIES,
    FIXTURES,
    copy_of,
    edit_json,
    edit_tensors,
    loaded,
    relative_error,
)
from safetensors.numpy import load_file

import portakern as pk
from portakern._checkpoints.saved import folder as replacement
from portakern._checkpoints.saved import writer

VERSION_1 = Path(__file__).parent / "saved" / "version_1"
TOKENS = np.arange(3, 250, 31)[None]
QUERY = "model.layers.0.self_attn.q_proj.weight"


def load(folder, device="cpu", **options):
    return pk.models.load(folder, device=device, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same(model, wanted):
    assert (model._config, model.dtype) == (wanted._config, wanted.dtype)
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.state(wanted))
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.fixture
def old(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "models" / "modèle d'été"))


@pytest.mark.parametrize(
    "source",
    [*(FIXTURES / f for f in FAMILIES), gguf_files.FOLDER / "llama.gguf", VERSION_1],
    ids=lambda path: path.name,
)
def test_every_weight_and_setting_comes_back(source, tmp_path):
    pk.models.save(model := load(source), tmp_path / "new" / "folder")
    assert_same(load(tmp_path / "new" / "folder"), model)


def test_logits_are_bit_identical_with_the_dtype_and_input_formats(tmp_path):
    model = load(FIXTURES / "llama", dtype="bfloat16", quantize="int4", input_format="int8")
    model.layers[1].attention.out.input_format = None
    model.norm.scale[...] *= 2
    pk.models.save(model, tmp_path)
    np.testing.assert_array_equal(load(tmp_path)(TOKENS), model(TOKENS), strict=True)
    assert load(tmp_path, input_format="fp8").layers[1].attention.out.input_format == "fp8"


@pytest.mark.parametrize("source", [FIXTURES / "llama", gguf_files.FOLDER / "mixtral.gguf"])
def test_the_tokenizer_is_saved_too(source, tmp_path):
    pk.models.save(load(source), tmp_path)
    saved, original = map(pk.models.load_tokenizer, (tmp_path, source))
    assert saved.encode_chat("naïve world") == original.encode_chat("naïve world")


@pytest.mark.parametrize("write", [pk.models.save, pk.models.export])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_tokenizer_that_cannot_be_read_is_copied_as_it_is(name, write, tmp_path):
    source = copy_of("llama", tmp_path)
    (source / "tokenizer.json").unlink()
    (source / name).write_bytes(b"{\xff\xfe cut sh")
    for _ in range(2):
        write(load(source), tmp_path / "out")
    for kept in (name, "tokenizer_config.json"):
        assert (tmp_path / "out" / kept).read_bytes() == (source / kept).read_bytes()


def test_a_large_model_is_saved_in_shards(old, monkeypatch):
    monkeypatch.setattr(writer, "_SHARD_BYTES", 20_000)
    pk.models.save(loaded("llama"), old)
    assert len(list(old.glob("*.safetensors"))) > 2
    assert_same(load(old), loaded("llama"))
    assert len({path.stat().st_mode for path in old.iterdir()}) == 1


def test_a_mesh_loads_and_saves_the_same_files(tmp_path):
    source = gguf_files.FOLDER / "llama.gguf"
    pk.models.save(load(source, "cpu:3"), tmp_path / "one")
    model = load(tmp_path / "one", jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,)))
    assert not all(leaf.is_fully_replicated for leaf in jax.tree.leaves(model))
    pk.models.save(model, tmp_path / "mesh")
    assert contents(tmp_path / "mesh") == contents(tmp_path / "one")


@pytest.mark.thorough
def test_two_processes_save_one_model_and_share_a_failure(tmp_path):
    script = """if True:
        import functools, sys, jax, pytest, portakern as pk
        from jax._src.lib import _jax
        address, index, source, folder = sys.argv[1:]
        # Left alone, Gloo listens on the host's own address.
        gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = gloo
        local = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, int(index), **local)
        model = pk.models.load(source, device=jax.sharding.Mesh(jax.devices(), "model"))
        pk.models.save(model, folder)
        with pytest.raises(OSError, match="Process 0" if int(index) else "is a file"):
            pk.models.save(model, folder + "/config.json")
        jax.distributed.shutdown()
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(index):
        arguments = (address, index, FIXTURES / "llama", tmp_path)
        run_python("-c", script, *arguments, timeout=300, JAX_NUM_CPU_DEVICES="1")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, "01"))
    assert_same(load(tmp_path), loaded("llama"))


def test_version_1_still_loads():
    wanted = np.load(VERSION_1.with_suffix(".npz"))
    logits = jax.jit(lambda model: model(wanted["tokens"]))(load(VERSION_1))
    assert relative_error(logits, wanted["logits"]) < 1e-4
    assert pk.models.load_tokenizer(VERSION_1).encode_chat("hi")[0] == 256


@pytest.mark.thorough
def test_it_runs_on_another_device_and_instruction_set(tmp_path):
    install_plugin(tmp_path, "acme")
    script = """if True:
        import sys, jax, numpy as np, portakern as pk
        assert pk.device.DeviceInfo("cpu").kernel_isa == "baseline"
        wanted = np.load(sys.argv[1] + ".npz")
        for name in ("cpu", "acme"):
            model = pk.models.load(sys.argv[1], device=name)
            logits = jax.jit(lambda model: model(wanted["tokens"]))(model)
            assert logits.device.platform == name
            print(np.linalg.norm(np.asarray(logits) - wanted["logits"]))
    """
    options = {"path": tmp_path, "JAX_PLATFORMS": "", "PORTAKERN_CPU_ISA": "baseline"}
    errors = [float(line) for line in run_python("-c", script, VERSION_1, **options).split()]
    assert len(errors) == 2
    assert max(errors) < 1e-4 * np.linalg.norm(np.load(VERSION_1.with_suffix(".npz"))["logits"])


def test_the_layout_is_the_one_in_the_manual():
    name = "model.layers.0.self_attn.v_proj.weight"  # int6 with zero points, 48 by 24
    tensors = load_file(VERSION_1 / "model.safetensors")
    codes, scales, zeros = (tensors[f"{name}.{x}"] for x in ("codes", "scales", "zero_points"))
    weight = np.empty((48, 24), np.float32)
    for row, column in np.ndindex(weight.shape):
        (tile, lane), (block, r), code = divmod(column, codes.shape[-1]), divmod(row, 32), 0
        for plane, below in ((4, 0), (2, 4)):
            word, i = divmod(r, 32 // plane)
            bits = int(codes[tile, 6 * block + below + word, lane]) >> 8 * (i % 4) + plane * (
                i // 4
            )
            code |= (bits & 2**plane - 1) << below
        group = tile, row // 32, lane
        weight[row, column] = (code - 32 - int(zeros[group])) * float(scales[group])
    stored = load(VERSION_1).layers[0].attention.value.kernel.get_value()
    np.testing.assert_array_equal(stored.dequantize(), weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "extra", nnx.Param(np.ones(2))), "extra is an added Param"),
        (lambda m: setattr(m.norm, "epsilon", 1.0), "norm has epsilon=1.0"),
        (lambda m: m.norm.scale.set_value(np.ones(3, np.float32)), r"norm.scale has shape \(3,\)"),
        (lambda m: setattr(m.layers[0].mlp, "up", m.layers[0].mlp.gate), "shared with another"),
    ],
)
def test_what_would_be_lost_is_refused(change, message, old):
    change(model := load(FIXTURES / "llama"))
    with pytest.raises(ValueError, match=message):
        pk.models.save(model, old)
    assert contents(old) == contents(VERSION_1)


def test_it_never_overwrites_what_it_did_not_write(old, tmp_path):
    (old / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(theirs := copy_of("llama", tmp_path))
    before = contents(old), contents(theirs)
    for path in (old, old / "notes.txt", old.parent, theirs, tmp_path / "link"):
        with pytest.raises(FileExistsError, match=r"did not write|is a file"):
            pk.models.save(loaded("llama"), path)
    assert (contents(old), contents(theirs)) == before


def test_a_file_that_appears_while_it_writes_is_kept(old, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: (old / "notes.txt").write_text("mine"))
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        pk.models.save(loaded("llama"), old)
    assert contents(old) == contents(VERSION_1) | {"notes.txt": b"mine"}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_one_model_is_whole_at_every_line(can_exchange, old, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(replacement, "_exchange", lambda *_: False)
    pk.models.save(loaded("llama"), tmp_path / "new")
    states, seen = [contents(old), contents(tmp_path / "new")], []

    def look(frame, *_):
        if frame.f_code.co_filename not in (replacement.__file__, writer.__file__):
            return None
        folder = old if old.exists() or can_exchange else next(old.parent.glob(".*.old"))
        seen.append(states.index(contents(folder)))
        return look

    previous = sys.gettrace()
    sys.settrace(look)
    try:
        pk.models.save(loaded("llama"), old)
    finally:
        sys.settrace(previous)
    assert (seen[0], seen[-1], seen) == (0, 1, sorted(seen))
    assert list(old.parent.iterdir()) == [old]


def test_a_failed_write_and_a_kill_leave_the_old_model(old):
    script = """if True:
        import os, resource, signal, sys, portakern as pk
        model, folder = pk.models.load(sys.argv[1], device="cpu"), sys.argv[2]
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            pk.models.save(model, folder)
        except OSError as error:
            print(len(os.listdir(os.path.dirname(folder))), error, flush=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)
        pk.models.save(model, folder)
    """
    command = [sys.executable, "-c", script, FIXTURES / "llama", old]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert done.stdout.startswith(f"1 {old} could not be written, and is unchanged")
    assert contents(old) == contents(VERSION_1)
    assert len(list(old.parent.iterdir())) == 2
    pk.models.save(loaded("llama"), old)
    assert list(old.parent.iterdir()) == [old]


def test_a_disk_that_is_found_full_only_at_the_flush(old, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        pk.models.save(loaded("llama"), old)
    assert (contents(old), list(old.parent.iterdir())) == (contents(VERSION_1), [old])


def test_a_newer_version_is_neither_loaded_nor_replaced(old):
    edit_json(old / "config.json", format_version=3, novelty=True)
    for action in (load, lambda folder: pk.models.save(loaded("llama"), folder)):
        with pytest.raises(ValueError, match=r"config\.json: format_version 3 is newer"):
            action(old)


@pytest.mark.parametrize(
    ("leaf", "change", "message"),
    [
        ("codes", None, f"lack tensor {QUERY}.codes"),
        ("row_order", None, f"{QUERY} fails its checksum"),
        ("codes", lambda codes: codes ^ 1, f"safetensors is damaged: tensor {QUERY}"),
        ("codes", lambda codes: codes.view(np.int32), f"{QUERY}.codes is I32"),
        ("scales", lambda scales: scales[:1], f"{QUERY}.scales has shape"),
    ],
)
def test_a_damaged_tensor_is_named(leaf, change, message, old):
    def edit(tensors):
        value = tensors.pop(f"{QUERY}.{leaf}")
        tensors.update({f"{QUERY}.{leaf}": change(value)} if change else {})

    edit_tensors(old, edit)
    with pytest.raises(ValueError, match=message):
        load(old)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format", "int9", "int9"),
        ("rows", 2**30, "has shape"),
        ("sparsity", 2, "'sparsity'"),
        ("format", "nf4", "checksum"),
        ("group_size", 31, "checksum"),
        ("rotation", 16, "checksum"),
    ],
)
def test_a_damaged_record_is_named(key, value, message, old):
    weights = json.loads((old / "config.json").read_text())["weights"]
    weights[QUERY]["quantization"][key] = value
    edit_json(old / "config.json", weights=weights)
    with pytest.raises(ValueError, match=message) as caught:
        load(old)
    assert QUERY in str(caught.value)
