"""The matrices C = sign C^T, held whole. This saves nothing, but works on any grid."""

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.space import Space
from fulqrum_gpu.parallel import executor
from fulqrum_gpu.parallel.mirror import mirror_schedule
from fulqrum_gpu.parallel.schedule import Apply
from fulqrum_gpu.tables.triangle import packed_size


class Mirrored(Space):
    """H keeps the sign, so only new directions need `project`."""

    def __init__(self, engine: Engine, sign: int) -> None:
        super().__init__(engine)
        self.sign, self.dimension = sign, packed_size(len(engine.strings[0]), sign)
        self._schedule = mirror_schedule(engine.layout.grid, engine.team.rank, executor.PIECE)
        engine.executor.reserve(self._schedule)

    def project(self, x: Array) -> None:
        xp = self.device.xp

        def average(_: Apply, opposite: Array, mine: Array) -> None:
            (xp.add if self.sign > 0 else xp.subtract)(mine, opposite.T, out=mine)
            mine *= 0.5

        self.engine.executor.run(self._schedule, x, x, average)
