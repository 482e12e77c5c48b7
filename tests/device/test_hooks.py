import warnings

import pytest

from portakern import _plugins, device
from portakern.device import _hooks, _info, _peaks


@pytest.fixture
def install(monkeypatch):
    for module, name in ((_info, "_instances"), (_peaks, "_since_reset")):
        monkeypatch.setattr(module, name, {})
    monkeypatch.setattr(_hooks, "_warned", set())
    return lambda **hooks: monkeypatch.setattr(
        _plugins, "backends", lambda: {"vendor": _plugins.Backend("cpu", **hooks)}
    )


def fail(_):
    raise OSError("no such register")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("isa", ["avx2", None])
def test_the_cpu_backend_names_its_instruction_set(install, isa):
    install(properties=lambda _: {"kernel_isa": isa})
    assert device.DeviceInfo("cpu").kernel_isa == isa
    assert device.DeviceInfo("cpu").core_count >= 1


def test_hooks_may_build_on_portakerns_answers(install):
    install(
        properties=lambda d: {"kind": f"tuned {device.DeviceInfo(d).index}"},
        memory_stats=lambda d: {"limit": device.memory_stats(d)["limit"] // 2},
    )
    assert device.DeviceInfo("cpu:1").kind == "tuned 1"
    assert device.get_memory_info("cpu:1")[1] == device.DeviceInfo("cpu:1").total_memory // 2


@pytest.mark.parametrize(
    ("hook", "value", "message"),
    [
        ("aliases", "fast", "is 'fast', but must be a list of strings"),
        ("properties", fail, "raised OSError: no such register"),
        ("properties", 3, "raised TypeError"),
        ("properties", lambda _: [1], r"returned \[1\], but must return a mapping"),
        ("properties", lambda _: {"index": 9}, "returned the key 'index'; the keys are kind"),
        ("properties", lambda _: {"core_count": "many"}, "returned core_count='many', but"),
        ("memory_stats", fail, "raised OSError"),
        ("memory_stats", lambda _: {"allocated": -1}, "returned allocated=-1, but"),
        ("empty_cache", fail, "raised OSError"),
        ("empty_cache", lambda _: None, "returned None, but must return an integer"),
    ],
)
def test_a_faulty_hook_warns_once_and_breaks_nothing(install, hook, value, message):
    def use_the_hook():
        assert not device.is_available("f")
        assert device.DeviceInfo("cpu").index == 0
        assert device.DeviceInfo("cpu").core_count >= 1
        assert device.memory_allocated("cpu") >= 0
        assert hook != "empty_cache" or device.empty_cache("cpu") >= 0

    install(**{hook: value})
    with pytest.warns(RuntimeWarning, match=f"The {hook} hook .* for 'cpu' {message}"):
        use_the_hook()
    with warnings.catch_warnings(action="error"):
        use_the_hook()
