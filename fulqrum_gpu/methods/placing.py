"""A state from elsewhere, laid out on a runtime with as much symmetry as it and H share."""

from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.methods.symmetry import choose_symmetry
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operators.kinds import AnyState, laid_out, state_of, storage_on
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.list_subspace import subspace_of

#: The weight that a state may have outside a sector. H does not couple it to the rest, so to drop
#: it changes every expectation value by about as little.
IMPURITY = 1e-14
_VECTORS = 2  # the state and its product


def placed_state(
    runtime: Runtime, hamiltonian: MolecularHamiltonian, guess: Guess, root: int, sign: Sign | None
) -> AnyState:
    """Collective. One of the guess's states, normalised; `sign` is that of C = sign C^T."""
    threshold = runtime.options.config.symmetry_threshold
    symmetry = choose_symmetry(hamiltonian, guess.strings, Settings(), threshold)
    subspace = subspace_of(guess.space, symmetry.orbsym, runtime.workers)
    weights = runtime.team.broadcast(guess.irrep_weights(root, subspace))
    *others, irrep = sorted(weights, key=weights.__getitem__)
    if sum(weights[other] for other in others) > IMPURITY * weights[irrep]:
        subspace, irrep = subspace_of(guess.space, 0 * symmetry.orbsym, runtime.workers), 0
    sign = sign if hamiltonian.restricted else None
    tiling = laid_out(runtime, subspace, [(irrep, sign)], _VECTORS, symmetry.found, hamiltonian)
    storage = storage_on(tiling, irrep, sign)
    vector = storage.empty()
    storage.fill(guess.strings, guess.chunks(root), vector)
    runtime.algebra.scale(vector, 1 / runtime.algebra.norm(vector))
    return state_of(storage, vector)
