"""Peaks since a chosen moment, on top of allocators whose own peak cannot be reset."""

import dataclasses
import threading

import jax

from portakern.device import _host, _readings
from portakern.device._readings import Reading


@dataclasses.dataclass
class Peak:
    """The highest value of one figure since some moment."""

    value: int | None = None
    # The source's own peak at that moment. Only a higher one is known to have come after it.
    floor: int = -1
    is_exact: bool = False

    def update(self, current: int | None, own_peak: int | None) -> None:
        if own_peak is not None and own_peak > self.floor:
            current, self.is_exact = max(own_peak, current or 0), True
        if current is not None:
            self.value = max(current, self.value or 0)


class Window:
    """A device's peaks since a reading, or since the process began."""

    def __init__(self, start: Reading | None = None) -> None:
        self.on_host = start is not None and start.on_host
        self.allocated, self.reserved = Peak(), Peak()
        if start is not None:
            self.allocated = Peak(start.allocated, start.peak_allocated or 0)
            self.reserved = Peak(start.reserved, start.peak_reserved or 0)

    def update(self, reading: Reading) -> None:
        self.on_host = reading.on_host
        self.allocated.update(reading.allocated, reading.peak_allocated)
        self.reserved.update(reading.reserved, reading.peak_reserved)


# Readings are taken under the lock, or a stale one could land in a window opened after it.
_lock = threading.RLock()
_since_reset: dict[jax.Device, Window] = {}
_blocks: dict[Window, jax.Device] = {}
_forgotten_resident_peak = Peak()


def sample(device: jax.Device, *, count_buffers: bool = True) -> tuple[Reading, Window]:
    """Takes a reading, shows it to every window on `device`, and gives the one since the reset."""
    with _lock:
        reading = _readings.read(device, count_buffers=count_buffers)
        if device not in _since_reset:
            _since_reset[device] = Window()
            if reading.on_host:
                _since_reset[device].reserved.value = _forgotten_resident_peak.value
        for window in (_since_reset[device], *(w for w, d in _blocks.items() if d == device)):
            window.update(reading)
        return reading, _since_reset[device]


def reset(device: jax.Device) -> Window:
    """Restarts the device's peaks from what is in use, and returns the window that has ended."""
    with _lock:
        reading, ended = sample(device)
        _since_reset[device] = Window(reading)
        return ended


def open_block(device: jax.Device) -> tuple[Reading, Window]:
    """Starts a window of its own, which leaves the others' peaks as they are."""
    with _lock:
        if sample(device, count_buffers=False)[0].on_host:
            _restart_resident_peak()
        reading, _ = sample(device)
        window = Window(reading)
        _blocks[window] = device
        return reading, window


def close_block(window: Window) -> None:
    with _lock:
        del _blocks[window]


def _restart_resident_peak() -> None:
    """Lowers the kernel's peak, which all devices share, after every window has noted it."""
    windows = [w for w in (*_since_reset.values(), *_blocks) if w.on_host]
    peaks = [_forgotten_resident_peak, *(window.reserved for window in windows)]
    resident = _host.resident()
    for peak in peaks:
        peak.update(*resident)
    if _host.restart_resident_peak():
        for peak in peaks:
            peak.floor = -1
