"""Makes the CPU's short arithmetic as coarse as a GPU's, so that the solver's logic meets FP16."""

import numpy as np

from fulqrum_gpu.devices.cpu_short import CpuShort, CpuShortTerms, CpuShortVectors
from fulqrum_gpu.devices.cuda_short import CudaShort


def rounded(array):
    with np.errstate(over="ignore"):
        array[...] = array.astype(np.float16)


def as_fp16(monkeypatch, noise=1e-3):
    """Vectors and integrals get FP16's digits and range, and each product's sums some noise."""
    rng = np.random.default_rng(0)

    def wrap(owner, name, after):
        plain = getattr(owner, name)

        def wrapped(self, *args):
            result = plain(self, *args)
            after(result, *args)
            return result

        monkeypatch.setattr(owner, name, wrapped)

    for name, place in {"narrow": 3, "combine": 2, "write_diagonal": 4, "divide": 5}.items():
        wrap(CpuShortVectors, name, lambda _, *args, place=place: rounded(args[place]))
    wrap(CpuShortTerms, "couplings", lambda table, *_: rounded(table.integrals))
    wrap(CpuShortTerms, "panels", lambda table, *_: rounded(table.fragments))
    add_diagonal = CpuShortVectors.add_diagonal

    def noisy(self, d, slack, x, y):
        y *= 1 + noise * rng.standard_normal(len(y), np.float32)
        rounded(y)
        add_diagonal(self, d, slack, x, y)
        rounded(y)

    monkeypatch.setattr(CpuShortVectors, "add_diagonal", noisy)
    monkeypatch.setattr(CpuShort, "error", CudaShort.error)
