import jax
import pytest

from portakern._dispatch import registry


@pytest.fixture
def restored_registry():
    """Takes back the kernels that a test registers."""
    before = list(registry._registered)
    yield
    if registry._registered != before:
        registry._registered[:] = before
        jax.clear_caches()
