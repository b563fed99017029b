"""What lasts as long as a job: its ranks, each one's device and threads, and the transport."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, replace

from fulqrum_gpu import interrupts
from fulqrum_gpu.config import timeout_in
from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.devices.short import Short
from fulqrum_gpu.parallel.algebra import Algebra
from fulqrum_gpu.parallel.backends import open_transport
from fulqrum_gpu.parallel.executor import Executor
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.options import Keywords, check_options
from fulqrum_gpu.parallel.placement import nodes_of, place
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import InProcess
from fulqrum_gpu.parallel.waiting import inside_call, note_meeting, note_parting
from fulqrum_gpu.parallel.world import world
from fulqrum_gpu.tables.workers import limiting_blas

_THREADED_BLAS = 1 << 21  # elements of a host vector


class Stopwatch(dict[str, float]):
    """Seconds by phase."""

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the time spent inside to this phase."""
        began = time.perf_counter()
        yield
        self[phase] = self.get(phase, 0.0) + time.perf_counter() - began


class Runtime:
    """It knows no molecule, so one serves any number of solves. To make or close is collective."""

    def __init__(self, keywords: Keywords) -> None:
        comm = keywords.get("comm")
        self.keywords = keywords
        self.seconds = Stopwatch()
        self.closed = False
        with interrupts.deferred(), inside_call(), ExitStack() as undo:
            self.comm = world(timeout_in(keywords.get("config"))) if comm is None else comm
            self.team = team = Team(self.comm, keywords.get("config"))
            undo.callback(team.close)
            with team.together():
                self.options = options = check_options(team.size, keywords)
                team.require_same(options.shared())
            with self.seconds.timing("device"), team.together():
                self.placement = placed = place(
                    team, options.device, options.gpu_ids, options.config
                )
                undo.callback(placed.workers.close)
                self.device = placed.device
                self.workers = placed.workers
            with self.seconds.timing("transport"), team.together(), self.device.activate():
                self.transport, self._why_backend = open_transport(
                    options.config.backend, team, placed
                )
                undo.callback(self.transport.close)
            undo.pop_all()
        note_meeting(team.size)  # its maker goes straight on to use it
        self.executor = Executor(team, self.device, self.transport)
        self.algebra = Algebra(team, self.device)
        #: The free bytes of the rank with the least, when they were last measured.
        self.least_free = 0

    @property
    def backend(self) -> str:
        """The transport's name."""
        return self.transport.name

    @property
    def nodes(self) -> Sequence[Sequence[int]]:
        """The ranks of each node, or of what the user counts as one."""
        per_node = self.options.intra_node_size
        return nodes_of(self.team.size, per_node) if per_node else self.placement.nodes

    @property
    def short(self) -> Short:
        """The device's short arithmetic, for a caller that knows it has one."""
        assert self.device.short is not None
        return self.device.short

    @contextmanager
    def active(self) -> Iterator[None]:
        """The frame of every collective call: on the device, with errors shared."""
        if self.closed:
            raise ValueError("the operator has been closed")
        self.require_own()
        with self.team.together(), self.device.activate():
            yield

    def require_own(self) -> None:
        """A forked child may use one rank on the CPU, and nothing else."""
        self.team.require_own()
        if self.device.name == "gpu" and self.team.forked:
            raise ValueError(
                "a forked process cannot use its parent's GPU: make this call in the parent, or "
                "start the worker by 'spawn' and load a saved result there"
            )

    @contextmanager
    def alone(self) -> Iterator["Runtime"]:
        """This rank as a job of its own, on the same device, threads and share of the memory."""
        self.release()
        note_parting()
        single = copy.copy(self)
        single.comm = LocalComm()
        single.team = Team(single.comm)
        single.options = replace(self.options, process_grid=None)
        single.placement = replace(self.placement, nodes=[[0]])
        single.transport, single._why_backend = InProcess(single.team, self.device), "one rank"
        single.executor = Executor(single.team, self.device, single.transport)
        single.algebra = Algebra(single.team, self.device)
        try:
            yield single
        finally:
            single.release()

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """For the making of something that will own the runtime."""
        with interrupts.deferred():
            try:
                yield
            except BaseException:
                self.close()
                raise

    def measure_memory(self) -> int:
        """Collective. This rank's free bytes; it also sets `least_free`."""
        self.team.check()
        free = self.device.free_bytes()
        self.least_free = min(self.team.gather(free))
        return free

    def limiting_blas(self, elements: int) -> AbstractContextManager[object]:
        """Only long host vectors gain from BLAS threads, which spin while they wait."""
        long = self.device.name == "cpu" and elements >= _THREADED_BLAS
        return limiting_blas(self.workers.count if long else 1)

    def record(self) -> dict[str, object]:
        """The settings and choices, safe for JSON."""
        return {
            "settings": asdict(self.options.config),
            "ranks": self.team.size,
            "nodes": len(self.nodes),
            "device": self.device.name,
            "hardware": self.device.description,
            "ranks_sharing_device": self.placement.sharers,
            "threads": self.workers.count,
            "kernels": self.device.terms[DOUBLE].form,
            "backend": self.backend,
        }

    def reasons(self) -> dict[str, str]:
        """Why those choices were made."""
        chosen = self.options.config.kernels == "auto"
        return {
            "device": self.placement.reason,
            "backend": self._why_backend,
            "kernels": "the best for this device" if chosen else "asked for",
        }

    def release(self) -> None:
        """Give back the exchange's buffers, and freed memory that is still cached."""
        self.executor.buffers.clear()
        self.device.release()

    def close(self) -> None:
        """Free the memory, the threads and the communicators."""
        if self.closed:
            return
        self.closed = True
        with interrupts.deferred():
            if not self.team.forked:  # else the GPU and the transport are the parent's
                self.device.spare_bytes = 0
                self.release()
                with self.device.activate():
                    self.transport.close()
            self.workers.close()
            self.team.close()
