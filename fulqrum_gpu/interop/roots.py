"""Whether sampled subspaces hold the state that is to be followed."""

import warnings
from collections.abc import Sequence

import numpy as np

from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.methods.symmetry import Symmetry, choose_symmetry
from fulqrum_gpu.model.checks import is_integer
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Strings, Subspace


def require_root(
    runtime: Runtime,
    hamiltonian: MolecularHamiltonian,
    subspaces: Sequence[Strings],
    settings: Settings,
) -> None:
    """Refuse a batch, before any of it is solved, if a subspace has too few determinants."""
    threshold = runtime.options.config.symmetry_threshold
    for number, strings in enumerate(subspaces):
        n_alpha, n_beta = map(len, strings)
        count, kind = n_alpha * n_beta, ""
        if settings.irrep is not None:
            symmetry = choose_symmetry(hamiltonian, strings, settings, threshold)
            count = Subspace(strings, symmetry.orbsym, runtime.workers).count(symmetry.irrep)
            kind = f" of the irrep of {settings.irrep}"
            if is_integer(settings.irrep):
                _require_fixed_numbering(hamiltonian, settings, symmetry)
                kind = f" of {symmetry.named(int(settings.irrep))}"
            kind += f" (orbsym={symmetry.orbsym.tolist()})"
        if count < settings.nroots:
            raise ValueError(
                f"subspace {number} of the batch, with {n_alpha} alpha and {n_beta} beta strings, "
                f"has {count or 'no'} determinant{'s' * (count != 1)}{kind}, and root "
                f"{settings.nroots - 1} needs {settings.nroots}. Sample more strings "
                "(samples_per_batch, max_dim), or ask for another state"
            )


def _require_fixed_numbering(
    hamiltonian: MolecularHamiltonian, settings: Settings, symmetry: Symmetry
) -> None:
    """Of more than eight irreps that it finds, a solve keeps those that suit its strings."""
    given = settings.orbsym is not None or hamiltonian._file_orbsym is not None
    if not given and not np.array_equal(symmetry.orbsym, symmetry.found):
        raise ValueError(
            f"irrep={settings.irrep} needs orbsym: the integrals have more than eight irreps, so "
            "each subspace would number them anew"
        )
    if not given and settings.irrep:
        warnings.warn(
            f"irrep={settings.irrep} is taken in the numbering of "
            f"orbsym={symmetry.orbsym.tolist()}, which was found from the integrals and follows no "
            "convention. Give orbsym too, or a determinant as irrep",
            stacklevel=2,
        )
