import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from device.support import run_python
from models.checkpoints import expected, loaded

_SECONDS_BEFORE_GIVING_UP = 300


@pytest.mark.thorough
def test_two_processes_give_the_one_process_loss_and_gradients(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(index):
        output = tmp_path / f"{index}.npz"
        arguments = ("-m", "models.two_processes", address, str(index), str(output))
        run_python(*arguments, timeout=_SECONDS_BEFORE_GIVING_UP, JAX_NUM_CPU_DEVICES="2")
        return np.load(output)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, range(2)))
    wanted = expected("qwen3")
    step = jax.jit(jax.value_and_grad(lambda model: model.loss(wanted["tokens"])))
    leaves = jax.tree.leaves(step(loaded("qwen3", dtype="float32")))
    alone = np.concatenate([np.ravel(leaf) for leaf in leaves])
    for result in results:
        np.testing.assert_allclose(result["Auto"], alone, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(result["Explicit"], alone, rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(result["greedy"], wanted["greedy"])
