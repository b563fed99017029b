"""A state from elsewhere, laid out on a runtime with as much symmetry as it and H share."""

import numpy as np

from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.methods.symmetry import choose_symmetry
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operators.footprint import Uses
from fulqrum_gpu.operators.plan import Demand, plan_tiling
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.subspace import Subspace

#: The weight that a state may have outside a sector. H does not couple it to the rest, so to drop
#: it changes every expectation value by about as little.
IMPURITY = 1e-14
_VECTORS = 2  # the state and its product


def placed_state(
    runtime: Runtime, hamiltonian: MolecularHamiltonian, guess: Guess, root: int, sign: Sign | None
) -> State:
    """Collective. One of the guess's states, normalised; `sign` is that of C = sign C^T."""
    threshold = runtime.options.config.symmetry_threshold
    symmetry = choose_symmetry(hamiltonian, guess.strings, Settings(), threshold)
    subspace = Subspace(guess.strings, symmetry.orbsym, runtime.workers)
    weights = runtime.team.broadcast(guess.irrep_weights(root, subspace))
    *others, irrep = sorted(weights, key=weights.__getitem__)
    if sum(weights[other] for other in others) > IMPURITY * weights[irrep]:
        subspace, irrep = (
            Subspace(guess.strings, np.zeros_like(symmetry.orbsym), runtime.workers),
            0,
        )
    sign = sign if hamiltonian.restricted else None
    pattern = subspace.pattern(irrep, sign)
    demand = Demand(subspace, pattern, _VECTORS, symmetry.found, Uses(hamiltonian))
    storage = Storage(plan_tiling(runtime, demand), irrep, sign)
    vector = storage.empty()
    storage.fill(guess.strings, guess.chunks(root), vector)
    runtime.algebra.scale(vector, 1 / runtime.algebra.norm(vector))
    return State(storage, vector)
