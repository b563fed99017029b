"""What goes into `solve --out`. All functions are collective."""

import argparse
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import cast

import numpy as np

from fulqrum_gpu.api.result import Result
from fulqrum_gpu.cli import roots
from fulqrum_gpu.formats.out import LEADING, Add, Arrays, rdm_key, writing_out
from fulqrum_gpu.log import log
from fulqrum_gpu.operators.density import Matrices
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.waiting import note_parting

_RDMS = ("gamma_a", "gamma_b", "G_aa", "G_ab", "G_bb")


def provenance(args: argparse.Namespace, result: Result) -> Arrays:
    """The flags with the configuration, as JSON text, and the package's version."""
    from importlib import metadata

    settings = vars(args) | {"config": result.run_record["settings"]}
    try:
        version = metadata.version("fulqrum-gpu")
    except metadata.PackageNotFoundError:  # run from a source tree
        version = "unknown"
    return {"settings": np.array(json.dumps(settings, default=str)), "version": np.array(version)}


def write_energies(path: str, team: Team, known: Arrays) -> None:
    """Only the arrays that are `known`, which takes no pass over the states."""
    with _adding(path, team) as add:
        add(known)


def write_whole(path: str, team: Team, known: Arrays, result: Result, order: int) -> None:
    """With them each root's leading determinants, natural occupations and RDMs up to `order`."""
    with _adding(path, team) as add:
        add(known)
        add(roots.leading(result, LEADING))
        natural = [add_rdms(add, result, root, order) for root in range(len(result.energies))]
        add({"natural_occupations": np.array(natural)})


def add_rdms(add: Add, result: Result, root: int, order: int) -> np.ndarray:
    """Hand over one root's RDMs, which are then freed, and give its natural occupations."""
    rdms = result.rdms(root, rank=max(order, 1))
    ones, twos = cast(tuple[Matrices, Matrices], rdms if order == 2 else (rdms, ()))
    natural = roots.natural_occupations(ones[0] + ones[1], result.spin_square[root])
    if order and root == 0 and np.isfinite(natural).all():
        log.info("natural occupations: %s", " ".join(f"{n:.4f}" for n in natural))
    kept = (*ones, *twos) if order else ()
    add({rdm_key(name, root): matrix for name, matrix in zip(_RDMS, kept, strict=False)})
    return natural


@contextmanager
def _adding(path: str, team: Team) -> Iterator[Add]:
    """Rank 0 writes. The others must learn of its failure before they wait in the result's team."""
    with team.together(), ExitStack() as stack:
        append = stack.enter_context(writing_out(path)) if team.rank == 0 else None

        def add(arrays: Mapping[str, np.ndarray]) -> None:
            note_parting()
            if append is not None:
                append(arrays)
            team.check()

        yield add
        note_parting()  # the file is yet to reach the disk
