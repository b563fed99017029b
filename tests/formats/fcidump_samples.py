"""Random integrals, and the FCIDUMP lines that spell them."""

import itertools


def random_h1(rng, norb):
    h1 = rng.normal(size=(norb, norb))
    return h1 + h1.T


def random_eri(rng, norb, symmetry=8, same_spin=True):
    eri = rng.normal(size=(norb,) * 4)
    eri = eri + eri.transpose(1, 0, 3, 2)
    if symmetry == 8:
        eri = eri + eri.transpose(1, 0, 2, 3)
    return eri + eri.transpose(2, 3, 0, 1) if same_spin else eri


def line(value, *indices):
    return " ".join([f"{value:.17E}", *map(str, (*indices, 0, 0, 0, 0)[:4])])


def triangle(p, q, r, s):
    return p >= q and r >= s


def canonical(p, q, r, s):
    return triangle(p, q, r, s) and (p, q) >= (r, s)


def eri_lines(eri, keep=canonical, order=lambda *indices: indices):
    """Write each nonzero element that `keep` selects; `order` maps its indices, counted from 1."""
    return [
        line(eri[indices], *order(*(index + 1 for index in indices)))
        for indices in itertools.product(range(len(eri)), repeat=4)
        if eri[indices] and keep(*indices)
    ]


def h1_lines(h1, order=lambda *indices: indices):
    return [line(h1[p, q], *order(p + 1, q + 1)) for p in range(len(h1)) for q in range(p + 1)]


def fcidump(keys, lines):
    """Return a file whose body starts on line 3."""
    return "\n".join([f" &FCI {keys},", " &END", *lines, ""])
