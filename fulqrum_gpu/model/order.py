"""Recognising two-electron integrals that are in physicists' order by mistake."""

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.model.integrals import Floats, is_physicists


def sign_of_physicists_order(matrix: Floats, index: NDArray[np.int32]) -> str | None:
    """Say what suggests that the alpha-beta pair matrix holds <pq|rs>, if anything does."""
    norb = len(index)
    if len(matrix) == norb**2 and is_physicists(matrix.reshape((norb,) * 4)):
        return "they have 8-fold symmetry once the middle indices are swapped"
    # A repulsion has 0 <= (pq|pq) <= (pp|qq) <= sqrt((pp|pp)(qq|qq)). The swap exchanges the
    # middle two, which shows even where only one of each set of equal integrals was kept.
    p, q = np.tril_indices(norb, -1)
    own = index.diagonal()
    coulomb, exchange = matrix[own[p], own[q]], matrix[index[p, q], index[p, q]]
    on_site = matrix[own, own].clip(0)
    swapped = (coulomb >= 0) & (coulomb <= exchange) & (exchange**2 <= on_site[p] * on_site[q])
    if swapped.all() and exchange.sum() > 2 * coulomb.sum():
        return "their exchange integrals (pq|pq) exceed their Coulomb integrals (pp|qq)"
    return None
