"""Laying beta links out as the `Items` of tables/mixed.py."""

import numpy as np

from fulqrum_gpu.tables.bits import compiled, int64, leaf
from fulqrum_gpu.tables.links import FIELDS, ODD, OTHER, Linking, P, Q, list_links
from fulqrum_gpu.tables.workers import count_parts, part_start

# A term's key is its class, its output row and its word, from these bits on.
_CLASS, _OUTPUT = 48, 16


@compiled
def some_items(
    links: Linking,
    classes: np.ndarray,
    labels: np.ndarray,
    class_passes: np.ndarray,
    most_links: int,
    span: tuple[int, int, int],
    before: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The fields of `Items`, without the end of the last link's terms.

    Args:
        classes, labels: (norb, norb), of each link.
        class_passes: (classes, 2), the first pass of each and their number.
        span: the first source row, the end, and a bound on their terms.
        before: the links and the terms of earlier rows.
    """
    start, stop, bound = span
    passes = 0
    for of_class in class_passes[:, 1]:  # numba's `sum` would make every run import SciPy's BLAS
        passes += of_class
    heads = np.empty((passes * (stop - start + bound // most_links), 4), np.int32)
    outputs, term_starts, terms = (
        np.empty(bound, np.int32),
        np.empty(bound, np.int32),
        np.empty(bound, np.int32),
    )
    listed, keys = np.empty((links.most, FIELDS), np.int64), np.empty(links.most, np.int64)
    n_heads = n_links = n_terms = 0
    for source in range(start, stop):
        count, first = list_links(links, source, source + 1, listed), n_links
        for e in range(count):
            p, q = listed[e, P], listed[e, Q]
            word = labels[p, q] << 1 | listed[e, ODD]
            keys[e] = classes[p, q] << _CLASS | listed[e, OTHER] << _OUTPUT | word
        _sort(keys[:count])
        for e in range(count):
            if e == 0 or keys[e] >> _OUTPUT != keys[e - 1] >> _OUTPUT:
                outputs[n_links] = keys[e] >> _OUTPUT & 0xFFFFFFFF
                term_starts[n_links] = before[1] + n_terms
                n_links += 1
            terms[n_terms] = keys[e] & 0xFFFF
            n_terms += 1
            value = keys[e] >> _CLASS
            if e + 1 == count or keys[e + 1] >> _CLASS != value:
                run = source, before[0] + first, n_links - first
                n_heads += _write_heads(run, class_passes[value], most_links, heads[n_heads:])
                first = n_links
    return (
        heads[:n_heads].copy(),
        outputs[:n_links].copy(),
        term_starts[:n_links].copy(),
        terms[:n_terms].copy(),
    )


@leaf
def _write_heads(run: tuple[int, int, int], passes: np.ndarray, most: int, out: np.ndarray) -> int:
    """Those of one row's links in one class: for each part of them, one in each pass."""
    source, first, size = run
    count, parts = 0, count_parts(size, most, int64(8))
    for part in range(parts):
        start = part_start(size, part, parts, int64(8))
        stop = part_start(size, part + 1, parts, int64(8))
        for the_pass in range(passes[0], passes[0] + passes[1]):
            out[count, 0], out[count, 1] = source, the_pass
            out[count, 2], out[count, 3] = first + start, stop - start
            count += 1
    return count


@leaf
def _sort(keys: np.ndarray) -> None:
    """Shell's sort: the lists are short, and numba's own takes seconds to compile."""
    gap = len(keys)
    while gap > 1:
        gap = gap // 3 + 1 if gap > 3 else 1
        for i in range(gap, len(keys)):
            key, j = keys[i], i
            while j >= gap and keys[j - gap] > key:
                keys[j] = keys[j - gap]
                j -= gap
            keys[j] = key
