"""The peak memory of a block of code."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

from portakern.device import _host, _peaks, _readings
from portakern.device._buffers import resolve_local, synchronize
from portakern.device._detection import DeviceLike

_SAMPLE_SECONDS = 0.001


@dataclasses.dataclass
class MemoryUsage:
    """A block's memory, in bytes. All but `start` are final once the block has ended.

    Attributes:
      start: in use when the block began.
      end: in use when it ended.
      peak: the most in use at once, `start` included.
      peak_is_exact: whether `peak` is the allocator's own, rather than sampled or estimated.
    """

    start: int
    end: int
    peak: int
    peak_is_exact: bool = False

    @property
    def increase(self) -> int:
        """How far the peak rose above `start`."""
        return self.peak - self.start


@contextlib.contextmanager
def track_memory(device: DeviceLike = None) -> Iterator[MemoryUsage]:
    """Measures the peak memory of a `with` block, waiting for the device at both ends.

    On CPU the peak includes the growth of the whole process's heap and resident memory, which is
    how it sees a jitted function's temporaries. Compile beforehand to leave the compiler's out.
    Blocks may nest, and they do not reset `max_memory_allocated`.
    """
    device = resolve_local(device)
    synchronize(device)
    if _readings.read(device, count_buffers=False).on_host:
        _host.trim_heap()  # Or temporaries would reuse resident pages, unseen.
    first, window = _peaks.open_block(device)
    start = first.allocated or 0
    usage = MemoryUsage(start, start, start)
    finished = threading.Event()
    # Trimming leaves up to 64 MiB resident in each thread's arena, where temporaries can hide.
    heap_start = _host.heap_in_use() if first.on_host else None
    heap = _peaks.Peak(heap_start)

    def sample_until_finished() -> None:
        while not finished.wait(_SAMPLE_SECONDS):
            # Counting buffers holds them, which would change the peak that is being measured.
            _peaks.sample(device, count_buffers=False)
            if heap_start is not None:
                heap.update(_host.heap_in_use(), None)

    sampler = threading.Thread(target=sample_until_finished, name="track_memory", daemon=True)
    sampler.start()
    try:
        yield usage
        synchronize(device)
    finally:
        finished.set()
        sampler.join()
        usage.end = _peaks.sample(device)[0].allocated or 0
        _peaks.close_block(window)
        usage.peak, usage.peak_is_exact = window.allocated.value or 0, window.allocated.is_exact
        if first.on_host and not usage.peak_is_exact:
            resident_growth = (window.reserved.value or 0) - (first.reserved or 0)
            heap_growth = (heap.value or 0) - (heap_start or 0)
            usage.peak = max(usage.peak, start + resident_growth, start + heap_growth)
