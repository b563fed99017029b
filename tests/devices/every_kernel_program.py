"""Launch every CUDA kernel on ragged shapes, for compute-sanitizer (scripts/sanitize)."""

import sys

import cupy
import numpy as np
from checks import check, check_labelled_roots, flatten
from listed import cases, check_operator, sample
from reference import molecule_like, on_ranks, random_problem, solved, symmetric

from fulqrum_gpu import GpuConfig, LocalComm, pt2, solve
from fulqrum_gpu.devices import cuda_list
from fulqrum_gpu.methods import pspace
from fulqrum_gpu.model.generate import generated_problem

cupy.cuda.set_allocator(None)  # the pool's large blocks would hide an overrun
pspace.SIZE = 60

# Lists: the product in both of its widths, S^2, the density matrices and PT2.
longer = sample(random_problem(2, 9, (4, 2), (100, 20), irreps=2), 900)
for many_links, case in ((24, cases()["unrestricted"]), (0, longer)):
    cuda_list.MANY_LINKS, cuda_list.MIXED = many_links, cuda_list.MIXED._replace(cached=20)
    check_operator(case, engine="listed", device="gpu")
if "racecheck" not in sys.argv:
    on_ranks(3, lambda comm: check_operator(longer, comm, engine="listed", device="gpu"))
with longer.solve(engine="listed", tol=1.0, spin_sq=2, solver="davidson", device="gpu") as result:
    assert pt2(longer.hamiltonian(), result).variance > 0

wide = random_problem(0, 10, (2, 5), (45, 131), "unrestricted")
narrow = random_problem(1, 7, (3, 4), (19, 35), irreps=4)
for kernels in ("sm90", "sm80", "fma"):
    if kernels == "fma" or int(cupy.cuda.Device().compute_capability) >= int(kernels[2:]):
        for problem in (wide, narrow):
            check(problem, device="gpu", config=GpuConfig(kernels=kernels))
# racecheck loses track of launches from several threads; these add no use of shared memory.
for exchange in () if "racecheck" in sys.argv else ("panel", "ring"):
    options = {"device": "gpu", "config": GpuConfig(exchange=exchange), "process_grid": (2, 2)}
    on_ranks(4, lambda comm, options=options: check(narrow, comm, **options))
molecule = molecule_like(0, nelec=(3, 2))
with solved(molecule, nroots=9, tol=1e-2, solver="davidson", device="gpu") as result:
    np.testing.assert_allclose(result.energies, np.linalg.eigvalsh(molecule.dense())[:9], atol=1e-2)
alike = molecule_like(1, norb=7)
with solved(alike, tol=1e-1, spin_sq=2, solver="davidson", device="gpu") as result:
    assert result.run_record["alpha_beta_symmetry"] == "packed, sign -1"
closed = symmetric(1, 7, (3, 3), (34, 34), alike=True)[0]
options = {"nroots": 3, "solver": "davidson", "device": "gpu"}
for ranks in (1,) if "racecheck" in sys.argv else (1, 4):
    on_ranks(ranks, lambda comm: check_labelled_roots(closed, comm, **options))

with solved(closed, **options) as result:
    for bra, ket in ((0, 1), (2, 1)):
        right = closed.transition_rdms(result.amplitudes(bra).T, result.amplitudes(ket).T)
        found = result.transition_rdms(bra, ket, rank=2)
        np.testing.assert_allclose(flatten(found), flatten(right), rtol=0, atol=1e-12)

# PT2, packed and plain, with intruders.
few = closed.alpha[::3]
for beta in (few, closed.alpha[1::4]):
    with solve(closed.hamiltonian(), few, beta, comm=LocalComm(), **options) as result:
        assert all(pt2(closed.hamiltonian(), result, root=root).variance > 0 for root in range(3))

# Cheap products: packed and plain, with both spin penalties, and in both variants of the kernel.
options = {"tol": 1e-2, "precision": "mixed", "device": "gpu"}
for kernels, problem, asked in (
    ("auto", alike, {"spin_sq": 0}),
    ("sm80", alike, {"spin_sq": 2}),
    ("fma", molecule, {"nroots": 5}),
):
    with solved(problem, config=GpuConfig(kernels=kernels), **asked, **options) as result:
        assert result.converged and result.run_record["cheap_products"]
for kernels in ("auto", "sm80", "fma"):
    config = GpuConfig(kernels=kernels)
    with solve(
        *generated_problem(30, 2, 131), comm=LocalComm(), config=config, **options
    ) as result:
        assert result.converged and result.run_record["cheap_products"]
if "racecheck" not in sys.argv:
    on_ranks(4, lambda comm: solved(alike, comm, spin_sq=0, **options).close())
print("all kernels ran")
