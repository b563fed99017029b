"""Keeping JAX, which qiskit-addon-sqd imports, from reserving most of the GPU."""

import os
import sys
import warnings

_SWITCH = "XLA_PYTHON_CLIENT_PREALLOCATE"


def stop_jax_preallocation() -> None:
    """Make JAX allocate on demand, unless the user has chosen otherwise.

    JAX reads the switch when it first touches a device, so it may have been imported already.
    """
    if _SWITCH in os.environ:
        return
    os.environ[_SWITCH] = "false"
    # Public calls that tell whether JAX has started would start it.
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    if started is not None and started() and sys.modules["jax"].default_backend() == "gpu":
        warnings.warn(
            "JAX has started on the GPU already and reserves most of its memory; set "
            f"{_SWITCH}=false, or import fulqrum_gpu.interop.sqd before computing with JAX",
            RuntimeWarning,
            stacklevel=2,
        )
