"""Run a program with NCCL ranks that share one GPU: each poses as a node, over loopback."""

import os
import runpy
import sys

from mpi4py import MPI

os.environ.update(
    NCCL_HOSTID=f"rank{MPI.COMM_WORLD.rank}",
    NCCL_SOCKET_IFNAME="=lo",
    NCCL_NET="Socket",
    NCCL_IB_DISABLE="1",
    NCCL_NET_PLUGIN="none",
    NCCL_RAS_ENABLE="0",
    NCCL_NVLS_ENABLE="0",
    NCCL_MNNVL_ENABLE="0",
    NCCL_MAX_CTAS="2",
)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
