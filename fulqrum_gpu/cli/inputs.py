"""The flags that name a problem and its layout, which several commands share."""

import argparse
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from fulqrum_gpu.config import BACKENDS, DEVICES, EXCHANGES, KERNELS, PRECISIONS, GpuConfig
from fulqrum_gpu.formats.counts import determinants_from_counts, read_counts, strings_from_counts
from fulqrum_gpu.formats.determinants import read_words
from fulqrum_gpu.formats.fcidump import read_fcidump
from fulqrum_gpu.formats.strings import read_strings
from fulqrum_gpu.methods.settings import Irrep
from fulqrum_gpu.methods.symmetry import fault_of_file_orbsym
from fulqrum_gpu.model.determinants import DeterminantList, Space, strings_of
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import string_irreps
from fulqrum_gpu.model.subspace import resolve_determinants, resolve_strings
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.team import Communicator, Team
from fulqrum_gpu.spaces.subspace import Strings

#: The integrals, and the alpha and the beta strings or None.
Start = tuple[MolecularHamiltonian, object, object]
_Read = TypeVar("_Read")


class Input(NamedTuple):
    """What the files hold."""

    hamiltonian: MolecularHamiltonian
    strings: Strings


def numbers(form: str) -> Callable[[str], tuple[int, ...]]:
    """A parser of whole numbers laid out like `form`, such as "PxQ" or "NA,NB"."""
    separator = "," if "," in form else "x"

    def parse(text: str) -> tuple[int, ...]:
        fields = re.split(r"\s*[x,]\s*", text.strip().lower())
        if len(fields) != form.count(separator) + 1 or not all(map(str.isdecimal, fields)):
            raise argparse.ArgumentTypeError(f"expected {form} in whole numbers, not {text!r}")
        return tuple(map(int, fields))

    return parse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def add_problem_arguments(
    parser: argparse.ArgumentParser, *, generated: bool = False, lists: bool = False
) -> None:
    add = parser.add_argument_group("input").add_argument
    add("--fcidump", metavar="FILE", required=not generated, help="integrals: FCIDUMP or .npz")
    add("--alpha-dets", metavar="FILE", help="alpha half strings; without strings, full CI")
    add("--beta-dets", metavar="FILE", help="beta half strings; by default the alpha ones")
    add("--counts", metavar="FILE", help="take the strings from measured counts or shots")
    add("--max-strings", type=positive, metavar="N", help="a spin: of --counts, or of --select")
    add("--merge-spins", action="store_true", help="use the samples' halves for both spins")
    if lists:
        add("--dets", metavar="FILE", help="a list of whole determinants, in place of strings")
        add("--as-determinants", action="store_true", help="take --counts as such a list")
    add("--nelec", type=numbers("NA,NB"), metavar="NA,NB", help="override the file's electrons")
    add("--symmetry", type=int, choices=(8, 4), help="permutational symmetry of the integrals")
    if generated:
        form = "ORBITALS,ELECTRONS,STRINGS"
        add(
            "--generate",
            type=numbers(form),
            metavar=form,
            help="a made-up case; counts are per spin",
        )


def _irrep(text: str) -> int | tuple[str, str]:
    if text.strip().isdecimal():
        return int(text)
    if match := re.fullmatch(r"\s*([01]+)\s*,\s*([01]+)\s*", text):
        return match[1], match[2]
    raise argparse.ArgumentTypeError(
        f"expected a number as in the file's ORBSYM, or a determinant as two bit strings "
        f"ALPHA,BETA, not {text!r}"
    )


def add_precision_argument(group: argparse._ArgumentGroup) -> None:
    text = "mixed finds corrections with cheap products (default: the faster)"
    group.add_argument("--precision", choices=PRECISIONS, default="auto", help=text)


def add_irrep_argument(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--irrep",
        type=_irrep,
        metavar="N|ALPHA,BETA",
        help="one symmetry: numbered as the file's ORBSYM, or that of a determinant",
    )


def add_state_arguments(group: argparse._ArgumentGroup) -> None:
    """The flags that say which states are wanted, and so change a job's size."""
    group.add_argument("--nroots", type=positive, default=1, metavar="N", help="default: 1")
    group.add_argument("--spin-sq", type=float, metavar="S2", help="aim for this S(S+1)")
    add_irrep_argument(group)


def first_label(args: argparse.Namespace, hamiltonian: MolecularHamiltonian) -> int | None:
    """The number from which the file's ORBSYM counts, or None if it is unusable."""
    return hamiltonian._file_numbering(config_from(args).symmetry_threshold)


def irrep_from(
    args: argparse.Namespace, hamiltonian: MolecularHamiltonian, space: Space | None
) -> Irrep | None:
    """--irrep as `solve` takes it. Without strings, any may be formed."""
    if not isinstance(args.irrep, int):
        return args.irrep
    first, labels = first_label(args, hamiltonian), hamiltonian._file_orbsym
    if first is None or labels is None:
        fault = fault_of_file_orbsym(hamiltonian)
        raise ValueError(
            f"--irrep {args.irrep} is numbered as the file's ORBSYM, but {fault}. Name the "
            "symmetry by one of its determinants instead: --irrep ALPHA,BETA"
        )
    orbsym = np.array(labels) - first
    if space is None:
        if args.irrep < first:
            raise ValueError(f"--irrep is numbered as the file's ORBSYM, from {first}")
        return args.irrep - first
    alpha, beta = (string_irreps(spin.occupations(), orbsym) for spin in strings_of(space))
    if isinstance(space, DeterminantList):
        holder, products = "the list has", alpha[space.columns] ^ beta[space.rows()]
    else:
        holder, products = "the strings form", np.unique(alpha)[:, None] ^ np.unique(beta)
    formed = (np.unique(products) + first).tolist()
    if args.irrep not in formed:
        raise ValueError(
            f"{holder} no determinant of --irrep {args.irrep}: numbered as the file's "
            f"ORBSYM, they have the irreps {formed}"
        )
    return args.irrep - first


def add_layout_arguments(parser: argparse.ArgumentParser, *, devices: bool = True) -> None:
    add = parser.add_argument_group("layout").add_argument
    add("--grid", type=numbers("PxQ"), metavar="PxQ", help="ranks along alpha by ranks along beta")
    add("--exchange", choices=EXCHANGES, help="how blocks travel (default: auto)")
    if devices:
        add("--backend", choices=BACKENDS, help="what carries them (default: auto)")
        add("--device", choices=DEVICES, default="auto", help="default: a GPU where there is one")
        add("--kernels", choices=KERNELS, help="form of the CUDA kernels (default: auto)")


def config_from(args: argparse.Namespace) -> GpuConfig:
    flags = {name: getattr(args, name, None) for name in ("exchange", "backend", "kernels")}
    given = {name: value for name, value in flags.items() if value}
    return replace(GpuConfig.from_environ(), **given)


def operator_options(args: argparse.Namespace, comm: Communicator) -> Keywords:
    return {
        "comm": comm,
        "process_grid": args.grid,
        "device": args.device,
        "config": config_from(args),
    }


def read_problem(args: argparse.Namespace, team: Team) -> Input:
    """Collective. Rank 0 reads the files and broadcasts."""
    return on_rank_0(_resolved, args, team)


def read_space(args: argparse.Namespace, team: Team) -> tuple[MolecularHamiltonian, Space]:
    """The same for a command that also takes a list of determinants."""
    return on_rank_0(_read_list, args, team) if names_list(args) else read_problem(args, team)


def names_list(args: argparse.Namespace) -> bool:
    """Whether the flags ask for a list of determinants."""
    return args.dets is not None or args.as_determinants


def read_start(args: argparse.Namespace, team: Team) -> Start:
    """The same, with the strings as they were given, if they were."""
    return on_rank_0(_read, args, team)


def on_rank_0(
    read: Callable[[argparse.Namespace], _Read], args: argparse.Namespace, team: Team
) -> _Read:
    team.require_same({f"values of --{k.replace('_', '-')}": v for k, v in vars(args).items()})
    return team.broadcast(read(args) if team.rank == 0 else None)


def _resolved(args: argparse.Namespace) -> Input:
    hamiltonian, alpha, beta = _read(args)
    return Input(hamiltonian, resolve_strings(hamiltonian, alpha, beta))


def _read(args: argparse.Namespace) -> Start:
    limited = args.max_strings and not getattr(args, "select", False)
    if (limited or args.merge_spins) and not args.counts:
        also = ", and --max-strings also to --select" if limited and "select" in args else ""
        raise ValueError(f"--max-strings and --merge-spins apply only to --counts{also}")
    if args.counts and (args.alpha_dets or args.beta_dets):
        raise ValueError("give the strings either by --counts or by --alpha-dets, not both")
    generate = getattr(args, "generate", None)
    if generate and (args.fcidump or args.alpha_dets or args.beta_dets or args.counts):
        raise ValueError("--generate takes the place of all input files")
    if generate:
        hamiltonian, strings = generated_problem(*generate)
        return hamiltonian, strings, strings
    if args.fcidump is None:
        raise ValueError("give --fcidump or --generate")
    hamiltonian = read_fcidump(args.fcidump, nelec=args.nelec, symmetry=args.symmetry)
    norb = hamiltonian.norb
    if args.counts is None:
        paths = args.alpha_dets, args.beta_dets
        alpha, beta = (None if path is None else read_strings(path, norb=norb) for path in paths)
    else:
        alpha, beta = strings_from_counts(
            read_counts(args.counts, norb=norb), norb, electrons_from(args, hamiltonian),
            max_strings=args.max_strings, merge_spins=args.merge_spins,
        )  # fmt: skip
    return hamiltonian, alpha, beta


def electrons_from(args: argparse.Namespace, hamiltonian: MolecularHamiltonian) -> tuple[int, int]:
    if hamiltonian.nelec is None:
        raise ValueError(
            f"--counts needs electron counts, which {args.fcidump} lacks: give --nelec"
        )
    return hamiltonian.nelec


def _read_list(args: argparse.Namespace) -> tuple[MolecularHamiltonian, DeterminantList]:
    if args.as_determinants and not args.counts:
        raise ValueError("--as-determinants applies only to --counts")
    flag = "--as-determinants" if args.as_determinants else "--dets"
    others = ["alpha_dets", "beta_dets", "max_strings", "merge_spins", "generate"]
    for other in (*others, "dets" if args.as_determinants else "counts"):
        if getattr(args, other, None):
            raise ValueError(
                f"{flag} gives a whole list of determinants, so --{other.replace('_', '-')} cannot "
                "go with it"
            )
    if args.fcidump is None:
        raise ValueError(f"{flag} needs --fcidump")
    hamiltonian = read_fcidump(args.fcidump, nelec=args.nelec, symmetry=args.symmetry)
    norb = hamiltonian.norb
    if args.dets is not None:
        return hamiltonian, resolve_determinants(hamiltonian, read_words(args.dets, norb)[0])
    nelec = electrons_from(args, hamiltonian)
    halves = determinants_from_counts(read_counts(args.counts, norb=norb), norb, nelec)
    return hamiltonian, resolve_determinants(hamiltonian, halves)
