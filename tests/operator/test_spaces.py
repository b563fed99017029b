"""The spaces of C = sign C^T against the dense reference."""

from contextlib import closing

import numpy as np
import pytest
from reference import on_ranks, random_problem

from fulqrum_gpu import LocalComm
from fulqrum_gpu.devices import cuda
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.mirrored import Mirrored
from fulqrum_gpu.operator.space import Space
from fulqrum_gpu.operator.triangle import Triangle
from fulqrum_gpu.operator.vectors import gather
from fulqrum_gpu.parallel import executor


def products(space, matrix):
    """The matrix after a round trip, H and S^2 - 2 of it, and its squared norm."""
    device, x, y = space.device, space.empty(), space.empty()
    space.take(device.xp.asarray(matrix.ravel()), x)

    def whole(vector):
        block = device.empty(matrix.size)
        space.expand(vector, block)
        return device.to_host(block)

    space.apply(x, y)
    found = [whole(x), whole(y)]
    space.add_spin_square(x, y, 1.0, 2.0)
    return *found, whole(y) - found[1], device.dots(x[None], x)[0]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("norb", "nelec", "count", "kind", "irreps"),
    [(4, 1, 2, "restricted", 1), (7, 3, 35, "restricted", 4), (8, 5, 42, "fourfold", 1)],
)
def test_a_triangle_against_the_reference(device, sign, norb, nelec, count, kind, irreps):
    rng = np.random.default_rng(0)
    problem = random_problem(0, norb, (nelec, nelec), (count, count), kind, irreps)
    problem = type(problem)(
        problem.h1, problem.eri, 0.3, problem.alpha, problem.alpha, problem.symmetry
    )
    matrix = rng.normal(size=problem.shape)
    part = ((matrix + sign * matrix.T) / 2).ravel()
    engine = Engine(problem.hamiltonian(), problem.alpha, None, comm=LocalComm(), device=device)
    with closing(engine), engine.active():
        found = products(Triangle(engine, sign), matrix)
    expected = part, problem.dense() @ part, problem.spin_square() @ part - 2 * part, part @ part
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-11)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("case", [(16, 8, 531), (30, 2, 301)])
def test_a_triangle_in_many_slabs_equals_the_whole_matrix(device, sign, case, monkeypatch):
    monkeypatch.setattr(cuda, "SLAB_BYTES", 1 << 16)
    hamiltonian, strings = generated_problem(*case)
    matrix = np.random.default_rng(0).normal(size=(case[2],) * 2)
    found = []
    for where, kind in ((device, lambda engine: Triangle(engine, sign)), ("cpu", Space)):
        engine = Engine(hamiltonian, strings, strings, comm=LocalComm(), device=where)
        with closing(engine), engine.active():
            found.append(products(kind(engine), matrix + sign * matrix.T))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-10)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("grid", [(1, 1), (3, 1), (2, 3)])
@pytest.mark.parametrize("count", [2, 37])
def test_imposing_the_sign_on_a_grid(device, sign, grid, count, monkeypatch):
    monkeypatch.setattr(executor, "PIECE", 50)
    hamiltonian, strings = generated_problem(9, 3, count)
    matrix = np.random.default_rng(0).normal(size=(count, count))

    def project(comm):
        engine = Engine(hamiltonian, strings, strings, comm=comm, device=device, process_grid=grid)
        with closing(engine), engine.active():
            x = engine.device.xp.asarray(matrix[np.ix_(engine.rows, engine.columns)].ravel())
            Mirrored(engine, sign).project(x)
            return gather(engine, x)

    for found in on_ranks(grid[0] * grid[1], project):
        np.testing.assert_array_equal(found, (matrix + sign * matrix.T) / 2)
