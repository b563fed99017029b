"""Finding determinants in a stored vector, and carrying amplitudes from one form to another.

In compiled functions a sign of 0 stands for a matrix that is not packed.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.formats.chunks import AnyChunk, ListChunk
from fulqrum_gpu.parallel.distribution import Share, Sign
from fulqrum_gpu.tables.bits import compiled, leaf

_ROOT_HALF = math.sqrt(0.5)


class Addresses(NamedTuple):
    """Element [b, a] is at starts[b] + places[a], if both are of a block and the row gets there."""

    row_blocks: np.ndarray  # -1 for a row that is not held
    starts: np.ndarray
    lengths: np.ndarray
    column_blocks: np.ndarray  # -2 for a column that is not held
    places: np.ndarray


def share_addresses(share: Share, n_beta: int, n_alpha: int) -> Addresses:
    """Those of one rank's share, by the strings' positions."""
    row_blocks, starts, lengths = np.full((3, n_beta), -1, np.int64)
    column_blocks, places = np.full((2, n_alpha), -2, np.int64)
    for number, block in enumerate(share.blocks.values()):
        rows, columns, table = block.rows.members(), block.columns.members(), block.of(share.table)
        row_blocks[rows] = column_blocks[columns] = number
        starts[rows] = table.starts
        lengths[rows] = table.lengths
        places[columns] = np.arange(len(columns))
    return Addresses(row_blocks, starts, lengths, column_blocks, places)


def matrix_addresses(n_beta: int, n_alpha: int) -> Addresses:
    """Those of the whole matrix, laid out as (n_alpha, n_beta)."""
    rows, columns = np.arange(n_beta), np.arange(n_alpha)
    return Addresses(
        0 * rows, rows, np.full(n_beta, n_alpha * n_beta), 0 * columns, n_beta * columns
    )


@leaf
def _locate(addresses: Addresses, row: int, column: int) -> int:
    if row < 0 or column < 0 or addresses.row_blocks[row] != addresses.column_blocks[column]:
        return -1
    place = addresses.places[column]
    return addresses.starts[row] + place if place < addresses.lengths[row] else -1


@compiled
def locate_all(addresses: Addresses, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Where each element [rows[i], columns[i]] is, or -1."""
    places = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        places[i] = _locate(addresses, rows[i], columns[i])
    return places


def add_chunks(
    chunks: Iterable[AnyChunk],
    alpha: np.ndarray,
    beta: np.ndarray,
    addresses: Addresses,
    sign: Sign | None,
    out: np.ndarray,
) -> None:
    """Add to `out`, which is packed with `sign`, the projection of the chunks on what it holds.

    `alpha` and `beta` give the position here of each of the chunks' strings, or -1.
    """
    for chunk in chunks:
        if isinstance(chunk, ListChunk):
            _add_listed(chunk, alpha, beta, addresses, sign or 0, out)
            continue
        rows, columns, lengths, values, theirs = chunk
        if theirs is None or sign is None:
            factor = 1.0 if theirs == sign else _ROOT_HALF
        elif theirs == sign:
            factor = 1.0
        else:
            continue
        stored = rows, columns, lengths, values
        _add(stored, theirs or 0, alpha, beta, factor, addresses, sign or 0, out)


@compiled
def _add(
    stored: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    theirs: int,
    alpha: np.ndarray,
    beta: np.ndarray,
    factor: float,
    addresses: Addresses,
    ours: int,
    out: np.ndarray,
) -> None:
    """`factor` applies off the diagonal of whichever matrix is packed."""
    rows, columns, lengths, values = stored
    unpacking = theirs != 0 and ours == 0
    rightmost, reached, first = -1, 0, 0
    for i in range(len(rows)):
        b, first = beta[rows[i]], first + (lengths[i - 1] if i else 0)
        while reached < lengths[i]:
            rightmost, reached = max(rightmost, alpha[columns[reached]]), reached + 1
        has_images = unpacking or (ours != 0 and rightmost > b)
        if not has_images and (b < 0 or addresses.row_blocks[b] < 0):
            continue  # unread, which spares a mapped file's pages
        for j in range(lengths[i]):
            a, value = alpha[columns[j]], values[first + j]
            own_image = rows[i] == columns[j] if theirs else a == b
            value = value if own_image else factor * value
            if ours and a > b:
                at, value = _locate(addresses, a, b), ours * value
            else:
                at = _locate(addresses, b, a)
            if at >= 0:
                out[at] += value
            if unpacking and not own_image:
                at = _locate(addresses, beta[columns[j]], alpha[rows[i]])
                if at >= 0:
                    out[at] += theirs * value


@leaf
def _add_listed(
    chunk: ListChunk,
    alpha: np.ndarray,
    beta: np.ndarray,
    addresses: Addresses,
    ours: int,
    out: np.ndarray,
) -> None:
    stop = 0
    for i in range(len(chunk.rows)):
        b, first, stop = beta[chunk.rows[i]], stop, stop + chunk.lengths[i]
        for j in range(first, stop):
            a = alpha[chunk.columns[j]]
            value = _ROOT_HALF * chunk.values[j] if ours and a != b else chunk.values[j]
            mirrored = ours != 0 and a > b
            at = _locate(addresses, a, b) if mirrored else _locate(addresses, b, a)
            if at >= 0:
                out[at] += ours * value if mirrored else value


def group_weights(
    chunks: Iterable[AnyChunk], alpha_groups: np.ndarray, beta_groups: np.ndarray
) -> np.ndarray:
    """[beta group, alpha group]: the squared norm of the chunks in each block.

    The groups are given for each of the chunks' strings.
    """
    weights = np.zeros((beta_groups.max() + 1, alpha_groups.max() + 1))
    for chunk in chunks:
        if isinstance(chunk, ListChunk):
            down = np.repeat(beta_groups[chunk.rows], chunk.lengths)
            np.add.at(weights, (down, alpha_groups[chunk.columns]), chunk.values**2)
            continue
        rows, columns, lengths, values, sign = chunk
        share = 0.5 if sign else 1.0
        _weigh(beta_groups[rows], alpha_groups[columns], lengths, values, share, weights)
        if sign:
            _weigh(alpha_groups[rows], beta_groups[columns], lengths, values, share, weights.T)
    return weights


@compiled
def _weigh(
    rows: np.ndarray,
    columns: np.ndarray,
    lengths: np.ndarray,
    values: np.ndarray,
    share: float,
    weights: np.ndarray,
) -> None:
    first = 0
    for i in range(len(rows)):
        for j in range(lengths[i]):
            weights[rows[i], columns[j]] += share * values[first + j] ** 2
        first += lengths[i]
