"""A vector together with the form in which it is stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.chunks import AnyChunk, Chunk
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.windows import AMPLITUDES
from fulqrum_gpu.spaces.addresses import add_chunks, matrix_addresses
from fulqrum_gpu.spaces.storage import Storage


@dataclass(frozen=True, eq=False)
class State:
    """`vector` is this rank's share, on its device."""

    storage: Storage
    vector: Array

    def chunks(self) -> Iterator[Chunk]:
        """This rank's part, on the host."""
        return self.storage.chunks(self.vector)

    def matrix(self) -> np.ndarray:
        """Collective. C[beta, alpha]: the transpose of `amplitudes`."""
        return self.amplitudes().T

    def amplitudes(self) -> np.ndarray:
        """Collective. The whole (n_alpha, n_beta) matrix on the host, with strings ascending."""
        subspace, team = self.storage.subspace, self.storage.runtime.team
        require_host_bytes(2 * self.vector.itemsize * subspace.dimension, "the whole vector")
        n_alpha, n_beta = map(len, subspace.strings)
        whole = np.zeros((n_alpha, n_beta))
        addresses = matrix_addresses(n_beta, n_alpha)
        add_chunks(
            self.chunks(), np.arange(n_alpha), np.arange(n_beta), addresses, None, whole.ravel()
        )
        return team.sum(whole) if team.size > 1 else whole

    def amplitudes_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Collective. C[rows[i], columns[i]], with the strings given by position."""
        storage, device = self.storage, self.storage.runtime.device
        factors = np.ones(len(rows))
        if storage.sign:
            factors[rows > columns] = AMPLITUDES.off
            factors[rows < columns] = storage.sign * AMPLITUDES.off
            rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
        places = storage.places(rows, columns)
        held = places >= 0
        values = np.zeros(len(rows))
        values[held] = device.to_host(self.vector[device.upload(places[held])])
        return factors * storage.runtime.team.sum(values)


def everyones_chunks(team: Team, mine: Iterable[AnyChunk]) -> Iterator[AnyChunk]:
    """Collective. The chunks of all ranks, on every rank, one at a time."""
    for rank in range(team.size):
        own = iter(mine if rank == team.rank else ())
        while (chunk := team.broadcast(next(own, None), root=rank)) is not None:
            yield chunk
