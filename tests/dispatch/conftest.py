import pytest
from dispatch.helpers import restoring_registry

from portakern._dispatch import tuned, tuning_file


@pytest.fixture
def restored_registry():
    with restoring_registry():
        yield


@pytest.fixture
def tuning_path(tmp_path, monkeypatch):
    """The tuning file that is in force during a test. It does not exist yet."""
    monkeypatch.setenv(tuning_file.VARIABLE, str(path := tmp_path / "tuning.json"))
    tuned.reload()
    yield path
    tuned.reload()
