"""H on whole matrices in ascending order, of which each rank has a plain block."""

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.operators.footprint import Uses
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.plan import Demand, log_tiling, plan_tiling
from fulqrum_gpu.operators.terms import HamiltonianTerms, require_same_problem
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.subspace import Strings, Subspace
from fulqrum_gpu.tables.symmetry import find_irreps


def whole_demand(subspace: Subspace, hamiltonian: MolecularHamiltonian, found: Labels) -> Demand:
    """What a product needs: its input and its output."""
    pattern = subspace.pattern(None, None)
    return Demand(subspace, pattern, 2, found, Uses(hamiltonian), plain_blocks=True)


def whole_operator(
    runtime: Runtime, hamiltonian: MolecularHamiltonian, strings: Strings
) -> Operator:
    """Collective. Plan it and build its tables, and add those phases to the runtime's seconds."""
    team, lanes, timing = runtime.team, runtime.device.lanes, runtime.seconds.timing
    with timing("checks"):
        require_same_problem(team, hamiltonian, strings)
    with timing("plan"), team.together(), lanes.phase("plan"):
        found = find_irreps(hamiltonian, runtime.options.config.symmetry_threshold)
        subspace = Subspace(strings, None, runtime.workers)
        tiling = plan_tiling(runtime, whole_demand(subspace, hamiltonian, found))
    with timing("tables"), team.together(), lanes.phase("tables"):
        operator = Operator(HamiltonianTerms(tiling, hamiltonian, found), Storage(tiling))
        operator.build_tables()
    log_tiling(tiling, sum(runtime.seconds.values()))
    return operator


def with_integrals(operator: Operator, hamiltonian: MolecularHamiltonian) -> Operator:
    """Collective. Keep the links, the grid and the exchange; decide the zeros afresh."""
    storage, subspace = operator.source, operator.source.subspace
    if hamiltonian.norb != subspace.norb:
        raise ValueError(f"the new integrals have {hamiltonian.norb} orbitals, not {subspace.norb}")
    hamiltonian.check_electrons(*subspace.nelec)
    require_same_problem(storage.runtime.team, hamiltonian, subspace.strings)
    found = find_irreps(hamiltonian, storage.runtime.options.config.symmetry_threshold)
    operator.terms.tables.clear()
    updated = Operator(HamiltonianTerms(storage.tiling, hamiltonian, found), storage)
    updated.build_tables()
    return updated
