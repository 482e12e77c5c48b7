import jax
import pytest

from portakern._dispatch import registry, tuned, tuning_file


@pytest.fixture
def restored_registry():
    """Takes back the kernels that a test registers."""
    before = list(registry._registered)
    yield
    if registry._registered != before:
        registry._registered[:] = before
        jax.clear_caches()


@pytest.fixture
def tuning_path(tmp_path, monkeypatch):
    """The tuning file that is in force during a test. It does not exist yet."""
    monkeypatch.setenv(tuning_file.VARIABLE, str(path := tmp_path / "tuning.json"))
    tuned.reload()
    yield path
    tuned.reload()
