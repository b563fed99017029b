"""Density matrices between two states, as PySCF's trans_rdm1s and trans_rdm12s give them.

g[p, q] = <bra| q+ p |ket>        G[p, q, r, s] = <bra| p+ r+ s q |ket>
"""

import numpy as np

from fulqrum_gpu.operators.density import Matrices, Rdms, resolved_between, summed_between
from fulqrum_gpu.operators.kinds import AnyState


def transition_matrices(bra: AnyState, ket: AnyState, rank: int) -> tuple[Matrices, Matrices]:
    """Collective. (ga, gb), and for rank 2 (Gaa, Gab, Gba, Gbb), for two states of one tiling."""
    ones, twos = resolved_between(bra, ket, rank)
    if not twos:
        return ones, ()
    aa, ab, bb = twos
    return ones, (aa, ab, np.ascontiguousarray(ab.transpose(2, 3, 0, 1)), bb)


def transition_rdms(bra: AnyState, ket: AnyState, rank: int, spin_summed: bool) -> Rdms:
    """Collective. The same in the forms that users get."""
    if spin_summed:
        return summed_between(bra, ket, rank)
    ones, twos = transition_matrices(bra, ket, rank)
    return ones if rank == 1 else (ones, twos)
