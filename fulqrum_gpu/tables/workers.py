"""Host threads for compiled functions, and the index arithmetic that all tables share."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from typing import TypeVar, cast
from weakref import WeakSet

import numpy as np
from threadpoolctl import ThreadpoolController

from fulqrum_gpu import interrupts
from fulqrum_gpu.tables.bits import compiled, leaf

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
TASKS = 4  # tables built at once


class Workers:
    """A pool of `count` threads; with one, work runs in the caller.

    Work that has not begun is dropped once an interrupt is noted. A forked child gets new threads.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._interruptible = interrupts.in_main_thread()
        self._begun: WeakSet[Future[object]] = WeakSet()
        self._pool: ThreadPoolExecutor | None = None
        # Apart from the pool, for whose threads such work may wait.
        self._aside: ThreadPoolExecutor | None = None
        if count > 1:
            self._make_pools()
            _threaded.add(self)

    def _make_pools(self) -> None:
        self._pool = ThreadPoolExecutor(self.count, "fulqrum_gpu")
        self._aside = ThreadPoolExecutor(TASKS, "fulqrum_gpu")

    def begin(self, work: Callable[[], _Result]) -> Callable[[], _Result]:
        """Start `work` in the background, if there are threads; call the answer for its result."""
        if self._aside is None:
            return work
        future = self._aside.submit(work)
        self._begun.add(cast(Future[object], future))

        def result() -> _Result:
            # The interrupt that ended it may be long past, and then is not raised again.
            dropped = future.cancelled() or isinstance(future.exception(), KeyboardInterrupt)
            return work() if dropped else future.result()

        return result

    def rest(self) -> None:
        """Leave no work in the background; what has not started is done when it is asked for."""
        wait([future for future in list(self._begun) if not future.cancel()])

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        def run(item: _Item) -> _Result:
            if self._interruptible and interrupts.noted():
                raise KeyboardInterrupt
            return function(item)

        items = list(items)
        if self._pool is None or len(items) < 2:
            return [run(item) for item in items]
        futures = []
        try:
            for item in items:
                futures.append(self._pool.submit(run, item))
            return [future.result() for future in futures]
        except BaseException:  # Ctrl-C too: no thread may go on writing to the caller's arrays
            running = [future for future in futures if not future.cancel()]
            while not all(future.done() for future in running):
                with suppress(KeyboardInterrupt):
                    wait(running)
            raise

    def split(self, span: range, least: int = 1, per_thread: int = 4) -> list[range]:
        """Pieces of `span`, a few for each thread, in multiples of `least`."""
        pieces = self.count * per_thread if self.count > 1 else 1
        step = max(1, -(-len(span) // (pieces * least))) * least
        return [span[start : start + step] for start in range(0, len(span), step)]

    def close(self) -> None:
        for pool in filter(None, (self._aside, self._pool)):
            pool.shutdown(cancel_futures=True)
        self._aside = self._pool = None
        _threaded.discard(self)


_threaded: WeakSet[Workers] = WeakSet()


def _before_fork() -> None:
    """A child would wait for ever for work in the background, or for a lock that this holds."""
    for workers in list(_threaded):
        wait([future for future in workers._begun if not future.done()])


def _after_fork_in_child() -> None:
    for workers in _threaded:
        workers._make_pools()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


@functools.cache
def _blas(with_scipy: bool) -> ThreadpoolController:
    """Kept, since finding the loaded libraries takes 10 ms. SciPy brings one of its own."""
    return ThreadpoolController().select(user_api="blas")


def limiting_blas(threads: int) -> AbstractContextManager[object]:
    """Hold BLAS to this many threads; by itself it takes every core, on every rank."""
    libraries = _blas("scipy.linalg" in sys.modules)
    return libraries.limit(limits=min(threads, len(os.sched_getaffinity(0))))


def offsets(counts: np.ndarray) -> np.ndarray:
    """0 followed by the running sum."""
    sums = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=sums[1:])
    return sums


def runs(*keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys starts, followed by the total length."""
    changed = np.zeros(len(keys[0]) + 1, dtype=bool)
    changed[0] = changed[-1] = True
    for key in keys:
        changed[1:-1] |= key[1:] != key[:-1]
    return np.flatnonzero(changed)


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of the given sizes, each member's group and its place in that group."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - offsets(counts)[group]


def cut_runs(starts: np.ndarray, most: int, unit: int) -> tuple[np.ndarray, ...]:
    """Cut runs into even parts of at most `most`, at multiples of `unit` from their starts.

    Returns each part's run, start and length.
    """
    return _cut_runs(np.ascontiguousarray(starts, np.int64), int(most), int(unit))


@leaf
def count_parts(size: int, most: int, unit: int) -> int:
    """Into how many `cut_runs` cuts a run of this size."""
    units = -(-size // unit)
    return -(-units // (most // unit))


@leaf
def part_start(size: int, part: int, parts: int, unit: int) -> int:
    """Where in the run each of them starts."""
    return min(part * -(-size // unit) // parts * unit, size)


@compiled
def _cut_runs(starts: np.ndarray, most: int, unit: int) -> tuple[np.ndarray, ...]:
    count = 0
    for run in range(len(starts) - 1):
        count += count_parts(starts[run + 1] - starts[run], most, unit)
    table, count = np.empty((3, count), np.int64), 0
    for run in range(len(starts) - 1):
        size = starts[run + 1] - starts[run]
        parts = count_parts(size, most, unit)
        for part in range(parts):
            first = part_start(size, part, parts, unit)
            table[0, count], table[1, count] = run, starts[run] + first
            table[2, count] = part_start(size, part + 1, parts, unit) - first
            count += 1
    return table[0], table[1], table[2]


def batches(weights: np.ndarray, most: int) -> list[slice]:
    """Consecutive items in batches, which but for their last item weigh less than `most`."""
    starts = runs(offsets(weights)[:-1] // most).tolist()
    return list(map(slice, starts, starts[1:]))


def int32_rows(*columns: np.ndarray) -> np.ndarray:
    """The columns side by side, as the kernels read them."""
    table = np.stack(columns, axis=-1)
    if table.size and table.max() > np.iinfo(np.int32).max:
        raise ValueError("a link table exceeds 2^31 entries; use more ranks")
    return np.ascontiguousarray(table, dtype=np.int32)
