"""Solve with each exchange named, and print a JSON line of what was done and what it cost."""

import json
import socket
import sys
from pathlib import Path

from mpi4py import MPI

import fulqrum_gpu as fq
from cluster.hosts import LINK
from cluster.water import FCIDUMP, STRINGS


def crossed() -> int:
    """The bytes that have crossed the link either way, once all ranks are here."""
    MPI.COMM_WORLD.Barrier()
    counters = Path("/sys/class/net") / LINK / "statistics"
    return sum(int((counters / f"{way}_bytes").read_text()) for way in ("rx", "tx"))


hamiltonian, strings = fq.read_fcidump(FCIDUMP), fq.read_strings(STRINGS)
hosts = MPI.COMM_WORLD.gather(socket.gethostname())
for exchange in sys.argv[1:]:
    before = crossed()
    with fq.solve(hamiltonian, strings, config=fq.GpuConfig(exchange=exchange)) as result:
        facts = {"bytes": crossed() - before, "hosts": hosts, "record": result.run_record}
        facts |= {"energy": result.energies[0], "converged": result.converged}
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps(facts), flush=True)
