"""The Fortran namelist that opens an FCIDUMP file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from fulqrum_gpu.formats.files import LineError, quoted
from fulqrum_gpu.model.checks import MAX_ORBITALS

MAX_LINES = 2000
MAX_CHARACTERS = 1 << 20

_OPENING = re.compile(r"\s*(?:[&$]\s*FCI\w*|(?=(?:NORB|NELEC|MS2)\s*=))", re.I)
_QUOTE_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|[!#].*""")
_TERMINATOR = re.compile(r"[&$/]\s*END(?:FCI)?\b|^\s*END\s*$|[/$]|^\s*&\s*$|&(?=\s*/)", re.I)
_KEY = re.compile(r"\b([A-Z]\w*)\s*(?:\([^()=]*\)\s*)?=", re.I)
_INTEGER = re.compile(r"(?:1\*)?([-+]?[0-9]{1,18})(?:\.0*)?")
_REPEATED = re.compile(r"(?:([0-9]{1,3})\*)?\+?([0-9]{1,9})")
_INTEGRAL_LINE = re.compile(r"\s*+[-+]?[0-9]*+\.[0-9][^\s,]*+(?:[\s,]++[0-9]++){4}\s*$")
# Keys that people write in place of MS2, with the value that each has for a closed shell.
_SPIN_KEYS = {"MS": 0, "SZ": 0, "SPIN": 0, "S": 0, "S2": 0, "MULT": 1, "MULTIPLICITY": 1}

_Assignments = dict[str, list[tuple[int, list[str]]]]


@dataclass(frozen=True)
class Header:
    """What the namelist says. ISYM and unknown keys are left out.

    Attributes:
        norb: NORB, which counts spin orbitals in some unrestricted files.
        electrons: NELEC, or None if it is missing or no integer.
        ms2: MS2; 0 if it is missing, None if it is no integer or `spin_key` stands in for it.
        spin_key: a key such as MS that suggests an open shell where MS2 is missing, or None.
        uhf: the flag UHF, which announces indices over spin orbitals.
        iuhf: the flag IUHF, which announces spin blocks between lines of zeros.
        general: block2's flag IGENERAL. It says that every permutation is written out, and is
            the only mark on that program's files over spin orbitals.
        fourfold: whether PERMSYM=4, the mark of `write_fcidump` on 4-fold integrals, is there.
        orbsym: ORBSYM, or None unless it gives a whole number for each of NORB.
        norb_line: the number of the line that gives NORB.
        last_line: the number of the line that holds the terminator.
        rest: what follows the terminator on that line.
    """

    norb: int
    electrons: int | None
    ms2: int | None
    spin_key: str | None
    uhf: bool
    iuhf: bool
    general: bool
    fourfold: bool
    orbsym: tuple[int, ...] | None
    norb_line: int
    last_line: int
    rest: str

    @property
    def fits_spin_orbitals(self) -> bool:
        """Whether NORB could count spin orbitals: it is even, and NELEC fits."""
        return self.norb % 2 == 0 and (self.electrons or 0) <= self.norb

    def nelec(self, norb: int) -> tuple[int, int] | None:
        """Return (n_alpha, n_beta), or None if NELEC and MS2 are impossible in `norb` orbitals."""
        if not self.electrons or self.ms2 is None or (self.electrons + self.ms2) % 2:
            return None
        n_alpha, n_beta = (self.electrons + self.ms2) // 2, (self.electrons - self.ms2) // 2
        return (n_alpha, n_beta) if 0 <= n_alpha <= norb and 0 <= n_beta <= norb else None


def read_header(stream: TextIO) -> Header:
    """Consume the namelist, and any title or comment lines before it."""
    first_line, text, rest = _namelist_text(stream)
    assignments = _assignments(text, first_line)
    if "NORB" not in assignments:
        raise LineError(first_line, "the header has no NORB")
    norb = _integer(assignments, "NORB")
    if norb is None or norb < 1:
        line, values = assignments["NORB"][0]
        raise LineError(line, f"NORB must be a positive integer, not {quoted(' '.join(values))}")
    for key, meaning in (
        ("ST", "similarity-transformed integrals, which are not Hermitian"),
        ("TREL", "relativistic, complex integrals"),
    ):
        if _flag(assignments, key):
            raise LineError(assignments[key][0][0], f"{key} marks {meaning} and not supported")
    others = [] if "MS2" in assignments else [key for key in _SPIN_KEYS if key in assignments]
    spin_key = next((key for key in others if _integer(assignments, key) != _SPIN_KEYS[key]), None)
    return Header(
        norb=norb,
        electrons=_integer(assignments, "NELEC"),
        ms2=_integer(assignments, "MS2") if "MS2" in assignments or spin_key else 0,
        spin_key=spin_key,
        uhf=_flag(assignments, "UHF"),
        iuhf=_flag(assignments, "IUHF"),
        general=_flag(assignments, "IGENERAL"),
        fourfold=_integer(assignments, "PERMSYM") == 4,
        orbsym=_orbsym(assignments, norb),
        norb_line=assignments["NORB"][0][0],
        last_line=first_line + text.count("\n"),
        rest=rest,
    )


def _namelist_text(stream: TextIO) -> tuple[int, str, str]:
    """Return the opening line's number, the text up to the terminator, and the rest of its line."""
    first_line = 0
    pieces: list[str] = []
    for number, line in _limited_lines(stream):
        line = _QUOTE_OR_COMMENT.sub(_unquoted_word, line.rstrip("\n").lstrip("\ufeff"))
        if not first_line:
            if _INTEGRAL_LINE.match(line):
                raise LineError(number, "integrals come before any header '&FCI NORB=...'")
            opening = _OPENING.match(line)
            if not opening:
                continue
            first_line, line = number, line[opening.end() :]
        if terminator := _TERMINATOR.search(line):
            pieces.append(line[: terminator.start()])
            return first_line, "\n".join(pieces), line[terminator.end() :]
        if _INTEGRAL_LINE.match(line):
            raise LineError(number, "integrals start, but the header was not closed by &END or /")
        pieces.append(line)
    if first_line:
        raise LineError(first_line, "the header that starts here is not closed by &END or /")
    raise LineError(1, "not an FCIDUMP file: it is empty or has no header '&FCI NORB=...'")


def _limited_lines(stream: TextIO) -> Iterator[tuple[int, str]]:
    number, room = 0, MAX_CHARACTERS
    while line := stream.readline(room + 1):
        number, room = number + 1, room - len(line)
        if number > MAX_LINES or room < 0:
            raise LineError(
                number,
                "not an FCIDUMP file: no header '&FCI NORB=... &END' ends within the limit of "
                f"{MAX_LINES:,} lines and {MAX_CHARACTERS:,} characters",
            )
        yield number, line


def _unquoted_word(match: re.Match[str]) -> str:
    """Drop a comment, and make a quoted value one word that can pass for no key or terminator."""
    return "" if match[0][0] in "!#" else re.sub(r"[^\w.+-]", "_", match[0][1:-1])


def _assignments(text: str, first_line: int) -> _Assignments:
    """Return, for each key in capitals, the line and the values of each of its assignments."""
    found: _Assignments = {}
    keys = list(_KEY.finditer(text))
    stops = [key.start() for key in keys[1:]] + [len(text)]
    line, counted = first_line, 0
    for key, stop in zip(keys, stops, strict=False):
        values = re.findall(r"[^\s,;&]+", text[key.end() : stop].upper())
        line, counted = line + text.count("\n", counted, key.start()), key.start()
        found.setdefault(key[1].upper(), []).append((line, values))
    return found


def _value(assignments: _Assignments, key: str) -> str:
    (first_line, first), *others = assignments[key]
    for line, values in others:
        if values != first:
            raise LineError(line, f"{key} was given another value on line {first_line}")
    return " ".join(first)


def _integer(assignments: _Assignments, key: str) -> int | None:
    match = _INTEGER.fullmatch(_value(assignments, key)) if key in assignments else None
    return int(match[1]) if match else None


def _orbsym(assignments: _Assignments, norb: int) -> tuple[int, ...] | None:
    """A namelist may write 4*1 for 1,1,1,1. Only a request for an irrep needs the labels."""
    if len(assignments.get("ORBSYM", ())) != 1 or norb > 2 * MAX_ORBITALS:
        return None
    labels: list[int] = []
    for value in assignments["ORBSYM"][0][1]:
        match = _REPEATED.fullmatch(value)
        if match is None or len(labels) >= norb:
            return None
        labels += [int(match[2])] * int(match[1] or 1)
    return tuple(labels) if len(labels) == norb else None


def _flag(assignments: _Assignments, key: str) -> bool:
    if key not in assignments:
        return False
    if (number := _integer(assignments, key)) is not None:
        return number != 0
    value = _value(assignments, key)
    if value.strip(".") not in ("T", "TRUE", "F", "FALSE"):
        raise LineError(assignments[key][0][0], f"{key} must be true or false, not {quoted(value)}")
    return value.strip(".").startswith("T")
