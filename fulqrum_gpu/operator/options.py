"""The operator's arguments, checked once and compared between ranks."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from fulqrum_gpu.config import DEVICES, GpuConfig
from fulqrum_gpu.model.checks import require_choice, require_count, require_counts
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.parallel.team import Team


@dataclass(frozen=True)
class Options:
    config: GpuConfig
    device: str
    gpu_ids: tuple[int, ...] | None
    process_grid: tuple[int, int] | None
    intra_node_size: int | None


def check_options(
    ranks: int,
    *,
    gpu_ids: Any = None,
    process_grid: Any = None,
    threads_per_block: int = 256,
    comm_backend: str = "auto",
    intra_node_size: int | None = None,
    build_threads: int = 0,
    config: GpuConfig | None = None,
    device: str = "auto",
    **unknown: Any,
) -> Options:
    """The keywords of TileGPUResidentHamiltonian, other than `comm`."""
    if unknown:
        settings = [name for name in unknown if name in GpuConfig.__dataclass_fields__]
        hint = f"; give config=GpuConfig({settings[0]}=...)" if settings else ""
        raise ValueError(f"unknown operator options: {', '.join(unknown)}{hint}")
    require_choice("device", device, DEVICES)
    require_count("threads_per_block", threads_per_block, 1)
    require_count("build_threads", build_threads, 0)
    if intra_node_size is not None:
        require_count("intra_node_size", intra_node_size, 1)
    config = GpuConfig.from_environ() if config is None else config
    if not isinstance(config, GpuConfig):
        raise ValueError(f"config must be a GpuConfig, not {type(config).__name__}")
    config = replace(
        config,
        backend=config.backend if comm_backend == "auto" else comm_backend,
        build_threads=build_threads or config.build_threads,
    )
    if gpu_ids is not None:
        gpu_ids = require_counts("gpu_ids", gpu_ids, 0)
    if process_grid is not None:
        process_grid = require_counts("process_grid", process_grid, 1)
        if len(process_grid) != 2 or process_grid[0] * process_grid[1] != ranks:
            raise ValueError(
                f"the process grid must be two numbers whose product is the rank count {ranks}; "
                f"got {' x '.join(map(str, process_grid))}"
            )
    return Options(config, device, gpu_ids, process_grid, intra_node_size)


def strings_digest(strings: StringSet) -> str:
    return hashlib.sha256(strings.words.data).hexdigest()


def require_same(team: Team, facts: dict[str, Any]) -> None:
    """Collective. Raise on every rank if any of the named values differs between ranks."""
    every = team.gather(facts)
    for rank, theirs in enumerate(every):
        for name, value in every[0].items():
            if theirs[name] != value:
                raise ValueError(
                    f"ranks 0 and {rank} were given different {name} "
                    f"({str(value)[:64]} and {str(theirs[name])[:64]})"
                )


def require_same_problem(
    team: Team, hamiltonian: MolecularHamiltonian, strings: Iterable[StringSet], options: Options
) -> None:
    if team.size == 1:
        return
    alpha, beta = map(strings_digest, strings)
    settings = asdict(options.config) | asdict(options)
    for own in ("config", "gpu_ids", "build_threads", "memory_fraction", "kernels"):
        del settings[own]
    problem = {"integrals": hamiltonian.digest(), "alpha strings": alpha, "beta strings": beta}
    require_same(team, problem | {f"settings of {name}": value for name, value in settings.items()})
