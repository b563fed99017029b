"""What `--out` keeps and `show` prints of each root, under the keys of docs/formats.md."""

import numpy as np

from fulqrum_gpu.api.result import Result
from fulqrum_gpu.formats.out import Arrays
from fulqrum_gpu.model.words import words_from_ints


def summary(result: Result, first_label: int) -> Arrays:
    """What the solve has left on the host. Labels count from `first_label`."""
    return {
        "energies": result.energies,
        "converged": np.array(result.converged),
        "residual_norms": result.residual_norms,
        "spin_square": result.spin_square,
        "irreps": result.irreps + first_label,
        "orbsym": result.orbsym + first_label,
        "dimension": np.array(result.run_record["dimension"]),
    }


def leading(result: Result, count: int) -> Arrays:
    """Collective. The amplitudes are (roots, count), and the strings (roots, count, 2) words."""
    found = [result.leading_determinants(count, root) for root in range(len(result.energies))]
    alpha, beta, amplitudes = zip(*found, strict=True)
    return {
        "leading_amplitudes": np.array(amplitudes),
        "leading_alpha": np.array([words_from_ints(strings.tolist()) for strings in alpha]),
        "leading_beta": np.array([words_from_ints(strings.tolist()) for strings in beta]),
    }


def natural_occupations(gamma: np.ndarray, spin_square: float = 0.0) -> np.ndarray:
    """The eigenvalues of a spin-summed one-particle RDM, descending.

    They are NaN where S^2 is: the spins of unrestricted integrals need not share their orbitals.
    """
    if np.isnan(spin_square):
        return np.full(len(gamma), np.nan)
    return np.linalg.eigvalsh(gamma)[::-1].clip(0)
