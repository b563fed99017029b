"""The operator on a list of determinants, under the module name that Fulqrum gives it."""

from fulqrum_gpu.api.full_strs import FullStrsGPUHamiltonian

__all__ = ["FullStrsGPUHamiltonian"]
