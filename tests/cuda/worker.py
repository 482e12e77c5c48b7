"""A process of its own, for what needs its own XLA flags, or can end the process or hang."""

import multiprocessing
import os
import signal
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

_PATIENCE = 600  # seconds


class Worker:
    """Calls functions in one process, which it replaces after a crash or a hang."""

    def __init__(self, prepare):
        self._prepare, self._pool, self._chip = prepare, None, None

    def on(self, chip):
        """The CUDA plugin keeps the compiler of the first chip that it meets."""
        if chip != self._chip:
            self.close()
        self._chip = chip
        return self

    def __call__(self, function, *args):
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(1, context, self._prepare)
            self._process = self._pool.submit(os.getpid).result()
        try:
            return self._pool.submit(function, *args).result(_PATIENCE)
        except (TimeoutError, BrokenExecutor) as error:
            if isinstance(error, TimeoutError):
                os.kill(self._process, signal.SIGKILL)
            self.close()
            raise

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None
