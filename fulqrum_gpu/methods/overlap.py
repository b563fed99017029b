"""Overlaps of states that lie on different determinants."""

from collections.abc import Sequence

import numpy as np

from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.operators.kinds import AnyState


def overlaps(states: Sequence[AnyState], others: Guess) -> np.ndarray:
    """Collective. [i, j] = <states[i] | others' state j>, summed over the common determinants.

    Each of the others is projected on each sector of `states`, unless symmetry leaves nothing.
    """
    subspace, runtime = states[0].storage.subspace, states[0].storage.runtime
    if (norb := others.strings[0].norb) != subspace.norb:
        raise ValueError(
            f"an overlap needs the same orbitals, but this result has {subspace.norb} and the "
            f"other {norb}"
        )
    sectors: dict[tuple[int | None, int | None], list[int]] = {}
    for root, state in enumerate(states):
        sectors.setdefault((state.storage.irrep, state.storage.sign), []).append(root)
    found = np.zeros((len(states), others.nroots))
    summary = others.summary
    labelled = summary is not None and summary.orbsym == subspace.orbsym.tolist()
    for (irrep, sign), roots in sectors.items():
        storage = states[roots[0]].storage
        projected = storage.empty()
        for other in range(others.nroots):
            if summary and labelled and irrep != summary.irreps[other]:
                continue
            if sign and others.sign(other) == -sign:
                continue
            storage.fill(others.strings, others.chunks(other), projected)
            found[roots, other] = [runtime.algebra.dot(states[i].vector, projected) for i in roots]
    return found
