"""What the vendor of the `acme` plugin would ship for portakern."""

from portakern._plugins import Backend

cached = [4096] * 4


def empty_cache(device):
    released, cached[device.id] = cached[device.id], 0
    return released


backend = Backend(
    "acme",
    aliases=["Roadrunner"],
    properties=lambda device: {"core_count": 64 + device.id, "instruction_sets": ["anvil"]},
    memory_stats=lambda device: {"reserved": 8192 + cached[device.id]},
    empty_cache=empty_cache,
)
