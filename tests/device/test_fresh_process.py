import pickle

import pytest
from device import support

from portakern.device import DeviceInfo


@pytest.fixture(scope="module")
def results():
    return support.run_checks("fresh_checks", PICKLED=pickle.dumps(DeviceInfo("cpu:3")).hex())


@pytest.mark.parametrize("name", support.check_names("fresh_checks"))
def test_fresh_process(results, name):
    assert results[name] is None, results[name]
