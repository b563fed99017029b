"""Counts as the BitArray that qiskit-addon-sqd's loop takes."""

from collections.abc import Mapping

import numpy as np
from qiskit.primitives import BitArray

from fulqrum_gpu.formats.counts import sample_bits
from fulqrum_gpu.log import log
from fulqrum_gpu.model.memory import require_host_bytes

_COPIES = 5  # of the shots, with a byte for each bit, while the addon finds the distinct ones


def shots_from(counts: Mapping[str, float], norb: int, nelec: tuple[int, int]) -> BitArray:
    """A row of packed bits for each shot. Those with wrong electron counts stay, to be repaired."""
    width, row_bytes = 2 * norb, (2 * norb + 7) // 8
    rows, total, right = bytearray(), 0, 0
    for key, count in counts.items():
        if count != int(count):
            raise ValueError(
                f"the SQD loop needs whole numbers of shots, but the count of {key} is {count:g}; "
                "multiply probabilities by the number of shots, and round them"
            )
        sample = sample_bits(key, width)
        beta, alpha = divmod(sample, 1 << norb)
        rows += sample.to_bytes(row_bytes, "big")
        total += int(count)
        right += int(count) * ((alpha.bit_count(), beta.bit_count()) == nelec)
    if not right:
        raise ValueError(
            f"none of the {total:,} shots has {nelec[0]} alpha electrons in its right half and "
            f"{nelec[1]} beta electrons in its left, and the loop starts from those; check nelec "
            "(--nelec)"
        )
    require_host_bytes(_COPIES * width * total, f"{total:.3g} shots")
    log.info(
        "shots: %d with the right electron counts, and %d to be repaired", right, total - right
    )
    distinct = np.frombuffer(rows, np.uint8).reshape(-1, row_bytes)
    return BitArray(distinct.repeat(np.fromiter(counts.values(), np.int64), axis=0), width)
