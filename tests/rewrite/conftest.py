import jax
import pytest


@pytest.fixture
def unoptimised():
    """For tests that compile many tiny programs, and run each once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
