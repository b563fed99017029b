"""What a program can rely on: signatures, members, record keys and flags."""

import contextlib
import inspect
import io
import re

from reference import molecule_like, solved

import fulqrum_gpu
from fulqrum_gpu.cli.main import main


def parameters(function):
    """[name, kind, default or None] of each."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def flags(command):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text.getvalue())))


def surface():
    from fulqrum_gpu.interop.pyscf import FCISolver
    from fulqrum_gpu.interop.sqd import solve_sci_batch

    problem, comm = molecule_like(0), fulqrum_gpu.LocalComm()
    strings = problem.alpha, problem.beta
    hamiltonian = problem.hamiltonian()
    objects = {
        "hamiltonian": hamiltonian,
        "result": solved(problem),
        "tile": fulqrum_gpu.TileGPUResidentHamiltonian(hamiltonian, *strings, comm=comm),
        "threaded": fulqrum_gpu.GPUHamiltonian(hamiltonian, alpha_strs=strings[0]),
        "config": fulqrum_gpu.GpuConfig(),
        "comm": comm,
        "fcisolver": FCISolver(),
    }
    calls = {name: getattr(fulqrum_gpu, name) for name in fulqrum_gpu.__all__}
    calls |= {"FCISolver": FCISolver, "solve_sci_batch": solve_sci_batch}
    names = {f"flags of {name}": flags(name) for name in ("solve", "plan", "bench", "doctor")}
    for owner, instance in objects.items():
        ours = [kind for kind in type(instance).__mro__ if kind.__module__.startswith("fulqrum")]
        members = {name for holder in (instance, *ours) for name in vars(holder) if name[0] != "_"}
        names[f"members of {owner}"] = sorted(members)
        for name in sorted(members):
            if inspect.ismethod(getattr(instance, name)):
                calls[f"{owner}.{name}"] = getattr(instance, name)
    for owner in ("result", "tile"):
        record = objects[owner].run_record
        inner = [f"{k}.{name}" for k, v in record.items() if isinstance(v, dict) for name in v]
        names[f"run_record of {owner}"] = sorted([*record, *inner])
    tile = objects["tile"]
    tile.matvec_local(tile.diag_local)
    for name in ("last_timing", "construction_timing", "predicted_hbm_bytes"):
        names[name] = sorted(getattr(tile, name))
    names["partition_diagnostic"] = sorted(tile.partition_diagnostic())
    objects["threaded"].close()
    return {"names": names, "calls": {name: parameters(call) for name, call in calls.items()}}
