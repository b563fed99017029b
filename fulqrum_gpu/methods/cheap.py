"""A sector's operator and preconditioner on short vectors."""

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.methods.penalty import Tally
from fulqrum_gpu.methods.pspace import Scale, Spectrum
from fulqrum_gpu.operators.cheap import CheapOperator
from fulqrum_gpu.parallel.short_algebra import ShortAlgebra
from fulqrum_gpu.spaces.storage import Storage


class CheapSector:
    """A `CheapProblem`, which holds the diagonal as a short vector. All methods are collective."""

    def __init__(
        self,
        operator: CheapOperator,
        storage: Storage,
        spectrum: Spectrum,
        scale: Scale,
        shift: float,
        tally: Tally,
        share: float,
    ) -> None:
        """`storage` is that of the FP64 vectors, and each product counts as `share`."""
        self._operator = operator
        self._spectrum = spectrum
        self._least_gap = scale.least_gap
        self._tally = tally
        self._share = share
        self._runtime = runtime = storage.runtime
        self.shift = shift
        self.factor = operator.factor
        short = operator.storage
        self.algebra = ShortAlgebra(
            runtime.algebra, runtime.short, short.size, short.rows, storage.rows
        )
        self._diagonal = operator.diagonal(shift)
        places = short.places(spectrum.rows, spectrum.columns)
        self._mine = places >= 0
        self._places = runtime.device.upload(places[self._mine])

    def apply(self, x: Array, y: Array, slack: float = 0.0) -> None:
        """y = factor (H + penalty - shift - slack |D - shift|) x."""
        with self._tally.product(self._runtime.device.lanes, self._share, cheap=True):
            self._operator.apply(self._diagonal, x, y, slack)

    def precondition(self, x: Array, out: Array, value: float, gain: float) -> None:
        """As `PSpace.precondition`, times gain and the least gap; so no norm grows beyond gain."""
        device, (_, _, levels, states) = self._runtime.device, self._spectrum
        inside = np.zeros(len(self._mine))
        inside[self._mine] = device.to_host(x[self._places])
        damping = self._least_gap / np.maximum(np.abs(levels - value), self._least_gap)
        inside = gain * (states @ (self._runtime.team.sum(inside) @ states * damping))
        shift, least = self.factor * (value - self.shift), self.factor * self._least_gap
        self._runtime.short.vectors.divide(self._diagonal, shift, least, gain * least, x, out)
        out[self._places] = device.upload(inside[self._mine].astype(out.dtype))
