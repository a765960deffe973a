"""Two forward passes at a time on a CPU, each on half of the threads.

Threads that share every operation wait for each other thousands of times in a pass, and pull each
other's results between their caches. Two lanes only meet once a layer.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

T = TypeVar("T")
_PASSES_PER_LANE = 4  # before the head gets its turn, on all threads


class Lanes:
    """Runs work in order, on one lane if the device or the thread count does not suit two."""

    def __init__(self, device: torch.device) -> None:
        self._threads = threads = torch.get_num_threads()
        self._suitable = device.type == "cpu" and threads % 2 == 0
        self._pool = ThreadPoolExecutor(self.count, "lane")
        if self.count > 1:
            together = threading.Barrier(self.count)

            def take_share(lane: int) -> None:
                torch.get_num_threads()  # a thread's first call would undo a setting made before
                together.wait()
                torch.set_num_threads(threads // 2)

            list(self._pool.map(take_share, range(self.count)))
            torch.set_num_threads(threads)  # it is also the default for threads that start later

    @property
    def count(self) -> int:
        """A thread count that is set later is obeyed too, on one lane."""
        return 2 if self._suitable and torch.get_num_threads() == self._threads else 1

    @property
    def at_once(self) -> int:
        """Pieces of work to give to `run` together."""
        return 1 if self.count == 1 else self.count * _PASSES_PER_LANE

    def run(self, work: Sequence[Callable[[], T]]) -> list[T]:
        """A piece of work may wait for the one before it."""
        if self.count == 1 or len(work) == 1:
            return [each() for each in work]
        futures = [self._pool.submit(torch.inference_mode()(each)) for each in work]
        try:
            return [future.result() for future in futures]
        finally:
            # From the end, so that nothing starts whose predecessor will never run.
            wait([future for future in reversed(futures) if not future.cancel()])
