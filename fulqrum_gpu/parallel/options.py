"""The keywords that say where and how a job runs, checked once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TypedDict

from fulqrum_gpu.config import DEVICES, GpuConfig
from fulqrum_gpu.model.checks import require_choice, require_count, require_counts
from fulqrum_gpu.parallel.team import Communicator


class Keywords(TypedDict, total=False):
    """The keywords of TileGPUResidentHamiltonian."""

    comm: Communicator | None
    gpu_ids: Sequence[int] | None
    process_grid: Sequence[int] | None
    threads_per_block: int
    comm_backend: str
    intra_node_size: int | None
    build_threads: int
    config: GpuConfig | None
    device: str


@dataclass(frozen=True)
class Options:
    """What `check_options` makes of them."""

    config: GpuConfig
    device: str
    gpu_ids: tuple[int, ...] | None
    process_grid: tuple[int, int] | None
    intra_node_size: int | None

    def shared(self) -> dict[str, object]:
        """The settings that must be the same on all ranks."""
        settings = asdict(self.config) | asdict(self)
        own = ("config", "gpu_ids", "build_threads", "memory_fraction", "kernels", "timeout")
        return {f"settings of {name}": v for name, v in settings.items() if name not in own}


def check_options(ranks: int, keywords: Keywords) -> Options:
    """Check all keywords but `comm`, for a job of so many ranks."""
    if unknown := [name for name in keywords if name not in Keywords.__annotations__]:
        settings = [name for name in unknown if name in GpuConfig.__dataclass_fields__]
        hint = f"; give config=GpuConfig({settings[0]}=...)" if settings else ""
        raise ValueError(f"unknown operator options: {', '.join(unknown)}{hint}")
    require_count("threads_per_block", keywords.get("threads_per_block", 1), 1)
    per_node = keywords.get("intra_node_size")
    gpu_ids = keywords.get("gpu_ids")
    return Options(
        config=_config(keywords),
        device=require_choice("device", keywords.get("device", "auto"), DEVICES),
        gpu_ids=None if gpu_ids is None else require_counts("gpu_ids", gpu_ids, 0),
        process_grid=_process_grid(keywords.get("process_grid"), ranks),
        intra_node_size=None if per_node is None else require_count("intra_node_size", per_node, 1),
    )


def _config(keywords: Keywords) -> GpuConfig:
    config = keywords.get("config")
    config = GpuConfig.from_environ() if config is None else config
    if not isinstance(config, GpuConfig):
        raise ValueError(f"config must be a GpuConfig, not {type(config).__name__}")
    backend = keywords.get("comm_backend", "auto")
    threads = require_count("build_threads", keywords.get("build_threads", 0), 0)
    return replace(
        config,
        backend=config.backend if backend == "auto" else backend,
        build_threads=threads or config.build_threads,
    )


def _process_grid(given: object, ranks: int) -> tuple[int, int] | None:
    if given is None:
        return None
    shape = require_counts("process_grid", given, 1)
    if len(shape) != 2 or shape[0] * shape[1] != ranks:
        raise ValueError(
            f"the process grid must be two numbers whose product is the rank count {ranks}; "
            f"got {' x '.join(map(str, shape))}"
        )
    return shape[0], shape[1]
