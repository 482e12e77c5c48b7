import pytest
from dispatch.helpers import restoring_registry

from portakern._dispatch.tuning import autotune, records, store


@pytest.fixture
def restored_registry():
    with restoring_registry():
        yield


@pytest.fixture
def tuning_path(tmp_path, monkeypatch):
    """The tuning file that is in force during a test. It does not exist yet. Nothing is raced."""
    monkeypatch.setenv(store.VARIABLE, str(path := tmp_path / "tuning.json"))
    monkeypatch.setenv(autotune.VARIABLE, "off")
    records.reload()
    yield path
    records.reload()
