"""Small distributed operators for the PRIMME tests. Run as a program, it is one MPI rank."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fulqrum_gpu.eigen.primme import distributed_primme_eigsh
from fulqrum_gpu.parallel.local import LocalComm


def matrix(n, seed=0, coupling=0.3):
    """Symmetric, with a dominant diagonal in shuffled order and values of both signs."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(n, n)) * coupling / np.sqrt(n)
    return noise + noise.T + np.diag(rng.permutation(np.linspace(-7.3, 12.0, n)))


class Rows:
    """The rows of a dense matrix, dealt out in blocks of the given sizes."""

    def __init__(self, dense, comm, sizes, xp=np):
        first = sum(sizes[: comm.Get_rank()])
        self.comm, self.shape, self.n_local = comm, dense.shape, sizes[comm.Get_rank()]
        self.mine = slice(first, first + self.n_local)
        self.rows, self.diagonal = dense[self.mine], np.diag(dense)[self.mine]
        self.xp, self.supports_device_matvec = xp, xp is not np
        self.products = 0

    def matvec_local(self, v):
        self.products += 1
        on_host = isinstance(v, np.ndarray)
        product = self.rows @ np.concatenate(self.comm.allgather(v.copy() if on_host else v.get()))
        return product if on_host else self.xp.asarray(product)


def on_threads(size, work):
    """`work(comm)` on linked ranks; gives each one's result, or the exception that it raised."""
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, comm) for comm in LocalComm.group(size)]
    return [future.exception() or future.result() for future in futures]


def assert_pairs(dense, values, vectors, expected, tol):
    """`vectors` has one column for each value."""
    np.testing.assert_allclose(values, expected, atol=max(tol, 1e-11))
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-9)
    assert np.linalg.norm(dense @ vectors - vectors * values, axis=0).max() < 1.01 * tol + 1e-12


def main():
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    operator = Rows(matrix(90), comm, [61, 0, 29])
    options = {"tol": 1e-8, "precond_diag_local": operator.diagonal}

    def monitor(value, residual):
        if comm.rank == 2 and operator.products > 3:
            raise ValueError("bad monitor")

    report = {}
    try:
        distributed_primme_eigsh(operator, 2, monitor=monitor, **options)
    except ValueError as error:
        report["error"] = str(error)
    values, vectors = distributed_primme_eigsh(operator, 2, **options)
    reports = comm.gather(report | {"values": values.tolist(), "vectors": vectors.tolist()})
    if comm.rank == 0:
        json.dump(reports, sys.stdout)


if __name__ == "__main__":
    main()
