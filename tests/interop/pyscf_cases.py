"""What the tests of the PySCF adapter share."""

import functools

import numpy as np
import pytest
from pyscf import gto, mcscf, scf
from threadpoolctl import threadpool_limits

from fulqrum_gpu.interop.pyscf import FCISolver

WATER = "O 0 0 0.12; H 0 0.76 -0.47; H 0 -0.76 -0.47"


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):  # faster on molecules this small
        yield


@functools.cache
def field(atom=WATER, basis="6-31g", irrep_nelec=(), **options):
    mean_field = scf.RHF(gto.M(atom=atom, basis=basis, verbose=0, **options))
    if irrep_nelec:
        mean_field.irrep_nelec = dict(irrep_nelec)
    return mean_field.run(conv_tol=1e-12)


def both(method, mean_field, norb, nelec, change=lambda mc: mc, **options):
    """The same calculation with our solver and with PySCF's."""
    runs = []
    for ours in (True, False):
        mc = method(mean_field, norb, nelec)
        if ours:
            mc.fcisolver = FCISolver(mean_field.mol, build_threads=1, **options)
        mc.fcisolver.conv_tol = 1e-12
        if method is mcscf.CASSCF:
            mc.conv_tol = 1e-9
        mc = change(mc)
        mc.kernel()
        assert mc.converged
        runs.append(mc)
    return runs


def close(found, expected, atol):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def setting(**attributes):
    def change(mc):
        vars(mc.fcisolver).update(attributes)
        return mc

    return change
