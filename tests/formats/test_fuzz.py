"""Damaged files give a result or a ValueError that names the file, and nothing else."""

import gzip
import io
import json
import lzma
import random

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, line, random_eri, random_h1

from fulqrum_gpu.formats.counts import read_counts, strings_from_counts
from fulqrum_gpu.formats.fcidump import read_fcidump
from fulqrum_gpu.formats.strings import read_strings

ROUNDS = 300
PIECES = [
    *(bytes([byte]) for byte in b"0123456789 \n\r\t,.-+=/&*#'\"()[]{}:eD\x00\xff"),
    *(b"nan", b"1e308", b"9" * 30, b"UHF=T,", b"IUHF=1,", b"0.0 0 0 0 0\n", "\u0663".encode()),
]

RNG = np.random.default_rng(0)
H1, ERI = random_h1(RNG, 2), random_eri(RNG, 2)
TEXT = fcidump("NORB=2,NELEC=2,MS2=0", [*eri_lines(ERI), *h1_lines(H1), line(1.0)]).encode()
BLOCKS = [eri_lines(ERI)] * 3 + [h1_lines(H1)] * 2
UHF = fcidump("NORB=2,IUHF=1", [text for block in BLOCKS for text in (*block, line(0.0))]).encode()
COUNTS = {"0101": 5, "1001": 2.5, "0x6": 1}


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def samples_of(path):
    counts = read_counts(path, norb=2) | {"0101": 1}
    return strings_from_counts(counts, 2, (1, 1))


CASES = {
    "plain.fcidump": (read_fcidump, TEXT),
    "fourfold.fcidump": (lambda path: read_fcidump(path, symmetry=4), TEXT),
    "blocks.fcidump": (read_fcidump, UHF),
    "fcidump.gz": (read_fcidump, gzip.compress(TEXT, mtime=0)),
    "fcidump.xz": (read_fcidump, lzma.compress(TEXT)),
    "integrals.npz": (read_fcidump, saved(np.savez_compressed, h1=H1, eri=ERI, constant=1.0)),
    "strings.txt": (read_strings, b"title\n0011 0.5\n'0101' # note\n1001\n"),
    "strings.npy": (read_strings, saved(np.save, np.array([3, 5, 9]))),
    "strings.bin": (lambda path: read_strings(path, norb=12), bytes([0, 3, 8, 1, 1, 4])),
    "counts.json": (samples_of, json.dumps(COUNTS, indent=1).encode()),
    "counts.txt": (read_counts, repr(COUNTS).encode()),
}


def damaged(data, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        piece = rng.choice([b"", rng.choice(PIECES), rng.choice(PIECES), data[at // 2 : at]])
        data = data[:at] + piece + data[at + rng.choice([0, 1, len(piece), 8, len(data)]) :]
    return data


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_damage(tmp_path, name):
    (reader, data), path, rng = CASES[name], tmp_path / name, random.Random(name)
    path.write_bytes(data)
    reader(path)
    messages = []
    for _ in range(ROUNDS):
        path.write_bytes(damaged(data, rng))
        try:
            reader(path)
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith(str(path)) for message in messages)
