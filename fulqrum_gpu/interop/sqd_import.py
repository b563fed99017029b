"""How qiskit-addon-sqd meets MPI when it is imported. Importing this module imports neither.

In a job the addon imports mpi4py's MPI, and carries on after an ImportError. But mpi4py's wheel
raises RuntimeError where it finds no MPI library.
"""

import importlib.util
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fulqrum_gpu.parallel.world import NO_LIBRARY

#: From any of these the addon concludes that it is in a job.
JOB_VARIABLES = ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MPI_LOCALNRANKS")
_RAISED = 3
_PROBE = f"""
import mpi4py
mpi4py.rc.initialize = False
try:
    from mpi4py import MPI
except RuntimeError:
    raise SystemExit({_RAISED})
"""


def _advice() -> str:
    names = [name for name in JOB_VARIABLES if name in os.environ] or ["SLURM_NTASKS"]
    return (
        f"qiskit-addon-sqd cannot be imported where {' or '.join(names)} is set, since it then "
        f"imports mpi4py, which finds no MPI library: {NO_LIBRARY}. A process that works alone can "
        f"instead be started by `env {' '.join(f'-u {name}' for name in names)} python ...`"
    )


@contextmanager
def explaining_missing_mpi() -> Iterator[None]:
    """Around an import of the addon."""
    try:
        yield
    except RuntimeError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__package__") != "mpi4py":
            raise
        raise RuntimeError(_advice()) from error


def import_without_mpi() -> None:
    """Make the addon take this process for the only one, whatever job it is in."""
    if importlib.util.find_spec("qiskit_addon_sqd") is None:
        raise ValueError(
            "sqd needs qiskit-addon-sqd: `pip install qiskit-addon-sqd`, or install the sqd extra"
        )
    hidden = {name: os.environ.pop(name) for name in JOB_VARIABLES if name in os.environ}
    try:
        from qiskit_addon_sqd import processes
    finally:
        os.environ.update(hidden)
    if processes.process_count() > 1:
        raise ValueError(
            "this program has imported qiskit-addon-sqd on several ranks already; start the "
            "command as a program of its own, or give solve_sci_batch to the addon's loop"
        )


def addon_warning() -> str | None:
    """What to do if the addon is installed and no MPI library loads, in a job or not."""
    if "mpi4py.MPI" in sys.modules or importlib.util.find_spec("qiskit_addon_sqd") is None:
        return None
    # In another process, since a library that is loaded here would stay.
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True)
    return _advice() if probe.returncode == _RAISED else None
