"""Runs checks in a fresh process, and installs the `acme` PJRT plugin and its kin for one."""

import ast
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import jax

HERE = Path(__file__).parent
MIB = 2**20


def run_python(*arguments, path=None, timeout=None, **environment):
    """The output of a new interpreter that has none of this one's JAX settings."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_", "PJRT_"))}
    folders = [path, HERE.parent, HERE.parent.parent, env.get("PYTHONPATH")]
    env |= {"PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder)}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=env | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_names(module):
    """The `check_*` functions of a module beside this one, found without importing it."""
    body = ast.parse((HERE / f"{module}.py").read_text()).body
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    return [name for name in names if name.startswith("check_")]


def run_checks(module, **options):
    """Each check's traceback, or None. They share one process, which takes a second to start."""
    return json.loads(run_python("-m", f"device.{module}", **options).splitlines()[-1])


def report_checks(namespace):
    """The other end of `run_checks`: runs the checks in the order in which they are written."""
    results = {}
    for name in [name for name in namespace if name.startswith("check_")]:
        try:
            namespace[name]()
            results[name] = None
        except BaseException:  # pytest's failures are not Exceptions.
            results[name] = traceback.format_exc()
    print(json.dumps(results))


def build_library(source, target, *flags):
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-o", target, HERE / source]
    subprocess.run([*command, *flags], check=True)


def install_plugin(folder, platform, priority=-10):
    """Makes JAX find a real PJRT plugin called `platform` once `folder` is on the path.

    Its priority is below the CPU's by default, so it is not the default platform.
    """
    wrapped = Path(importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").origin).parent
    library = folder / f"{platform}.so"
    defines = f'-DNAME="{platform}"', f'-DWRAPPED="{wrapped / "xla_cpu_pjrt.so"}"'
    build_library("acme.c", library, f"-I{wrapped / 'include'}", *defines, "-ldl")
    # JAX has its own rules for backends that are registered as cuda or tpu.
    name = f"{platform}_stand_in" if platform in ("cuda", "tpu") else platform
    install_plugin_module(
        folder,
        name,
        f"xla_bridge.register_plugin({name!r}, library_path={str(library)!r}, priority={priority})",
    )


def install_plugin_module(folder, name, statement):
    (folder / "jax_plugins").mkdir(exist_ok=True)
    source = f"from jax._src import xla_bridge\n\ndef initialize():\n    {statement}\n"
    (folder / "jax_plugins" / f"{name}.py").write_text(source)


def install_backend(folder, name, target):
    """Declares a `portakern.backends` entry point, as a vendor's wheel does."""
    record = folder / f"{name}-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[portakern.backends]\n{name} = {target}\n")


@contextlib.contextmanager
def compilations():
    """A list that gains an entry at each of JAX's compile events."""
    events = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
