import pytest
from device.support import run_python


@pytest.mark.parametrize(("cores", "devices"), [(1, 1), (1, 4), (64, 4)])
def test_many_python_threads_call_every_kernel_at_once(cores, devices):
    output = run_python(
        "-m", "native.many_threads", str(cores), timeout=600, JAX_NUM_CPU_DEVICES=str(devices)
    )
    assert output == f"24 threads agreed on {devices} devices\n"
