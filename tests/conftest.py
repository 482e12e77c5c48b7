import os

import jax
import pytest

# No test, nor any process that one starts, follows the user's own tuning.
os.environ["PORTAKERN_TUNING_FILE"] = "off"
os.environ["PORTAKERN_CUDA_CACHE"] = "off"

# Placement and sharding are tested on four devices.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def unoptimised():
    """For tests that compile many tiny programs, and run each once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
