"""Compression and encodings, the limits on a file's size, and files of many blocks."""

import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, line, random_eri, random_h1

from fulqrum_gpu import read_fcidump, read_strings
from fulqrum_gpu.formats import archive, counts_text, fcidump_body, limits, npy, strings_rows
from fulqrum_gpu.formats.counts import read_counts

STRINGS = [f"{value:012b}" for value in range(1 << 12) if value.bit_count() == 4]
TEXT = "\n".join(STRINGS).encode()
COUNTS = {string: count for count, string in enumerate(STRINGS)}
HEADER = b"&FCI NORB=20,NELEC=2 /\n"


def zstd_compress(data):
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return pytest.importorskip(module).compress(data)


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd_compress]


@pytest.fixture
def saved(tmp_path):
    def write(content, name="sample"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def small(monkeypatch):
    """Shrink the blocks, the longest line, and the fixed part of every large limit."""
    monkeypatch.setattr(limits, "BLOCK_CHARACTERS", 200)
    monkeypatch.setattr(fcidump_body, "CHUNK_CHARACTERS", 200)
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 400)
    monkeypatch.setattr(counts_text, "_PIECE_CHARACTERS", 100)
    monkeypatch.setattr(npy, "BLOCK_BYTES", 4096)
    for module in (archive, counts_text, fcidump_body, limits, npy, strings_rows):
        for name, limit in vars(module).items():
            if isinstance(limit, limits.Limit) and limit.base > 10_000:
                base = 20_000 if "characters" in limit.what or "bytes" in limit.what else 1000
                scale = 1 if limit.each or limit is counts_text.ENTRY_CHARACTERS else 10
                monkeypatch.setattr(module, name, replace(limit, base=base * scale))


@pytest.mark.parametrize("name", ["sample", "sample.gz", "sample.xz"])
@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
def test_content_decides_and_members_are_joined(saved, compress, name, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    monkeypatch.delattr(threading.Thread, "start")
    data = TEXT.decode().encode("utf-32")
    assert read_strings(saved(compress(data[:1]) + compress(data[1:]), name)) == STRINGS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_marks(saved, encoding):
    assert read_counts(saved(("\ufeff" + json.dumps(COUNTS)).encode(encoding))) == COUNTS


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
def test_pipes(compress):
    source, sink = os.pipe()
    os.write(sink, compress(TEXT))
    os.close(sink)
    assert read_strings(f"/dev/fd/{source}") == STRINGS
    os.close(source)


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_damaged_streams_name_the_file(saved, compress):
    data = compress(TEXT)
    for damaged in (data[:-9], data[:10] + b"\xff" * 40 + data[50:]):
        with pytest.raises(ValueError, match="sample: cannot read the file: it is damaged"):
            read_strings(saved(damaged))


def array_header(dtype, shape):
    stream = io.BytesIO()
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


FILLERS = [b"\0", b" ", b"\n", b"# note\n", b"#" * 150 + b"\n", b"1", b","]
RUNAWAYS = [
    *((read_strings, start, unit) for start in (b"", b"[") for unit in FILLERS),
    *((read_fcidump, start, unit) for start in (b"&FCI ", HEADER) for unit in FILLERS),
    *((read_counts, b"{", unit) for unit in FILLERS),
    (read_strings, b"", b"0011\n"),
    (read_strings, b"", b"a title\n"),
    (read_strings, b"[", b'"0011", '),
    (read_strings, array_header("<i8", (1 << 40,)), b"\0"),
    (read_strings, array_header("<U9999", (1,)), b"\0"),
    (read_strings, array_header("<i8", (1,)), b"\0"),
    (read_strings, b"\x93NUMPY\2\0\xff\xff\xff\xff", b" "),
    (read_fcidump, HEADER, b"1.0 1 1 1 1\n"),
    (read_fcidump, HEADER, b"1.0 1 1 1 1 ! note\n"),
    (read_fcidump, b"PK\3\4", b"\0"),
    (read_counts, b"{", b'"0101": 1, '),
    (read_counts, b"{", b"'0101': 1,\n"),
    (read_counts, b"[", b"[],"),
    (read_counts, b"", b'{"a":'),
]


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("reader", "start", "unit"),
    RUNAWAYS,
    ids=lambda value: getattr(value, "__name__", None) or str(value)[:22],
)
def test_a_runaway_file_is_refused_long_before_its_end(saved, reader, start, unit):
    # A reader that went on to the end would report the damage there.
    data = gzip.compress(start) + gzip.compress(unit * (100_000 // len(unit)), 1) * 20
    with pytest.raises(ValueError, match=r"sample.*the limit (is|of) [0-9]"):
        reader(saved(data + b"damage"))


@pytest.mark.usefixtures("small")
def test_limits_that_no_distinct_data_lift(saved):
    with pytest.raises(ValueError, match="too many strings: the limit is 10,000"):
        read_strings(saved(bytes(10_001), "a.bin"), norb=8)
    with pytest.raises(ValueError, match="too many strings: the limit is 10,000"):
        read_strings(saved("\n".join(STRINGS * 21)))
    with pytest.raises(ValueError, match="too many entries: the limit is 10,000"):
        read_counts(saved(json.dumps(dict.fromkeys(map(hex, range(10_002)), 1))))
    with pytest.raises(ValueError, match="entries for NORB=1: the limit is 1,032"):
        read_fcidump(saved(fcidump("NORB=1", [f"1.0 {p} 1 1 1" for p in range(2000)])))


@pytest.mark.parametrize("opening", ["[", '{"a":', '["]",', "("])
def test_deep_nesting_needs_no_recursion_limit(saved, opening):
    with pytest.raises(ValueError, match="nested brackets: the limit is 100"):
        read_counts(saved(" " * limits.BLOCK_CHARACTERS + opening * 101))
    assert read_counts(saved(json.dumps({"note": "[" * 200, "counts": COUNTS}))) == COUNTS


@pytest.mark.parametrize(
    "value", ["-" * 50_000 + "1", "1+" * 30_000 + "1", "1+" * 50_000 + "1"], ids=len
)
def test_long_expressions_are_refused(saved, value):
    with pytest.raises(ValueError, match=r"not JSON|in one entry of a Python dict: the limit"):
        read_counts(saved(f"{{'01': {value}}}"))


@pytest.mark.usefixtures("small")
def test_real_files_outgrow_the_fixed_part_of_the_limits(saved):
    strings = STRINGS * 6
    weighted = "".join(f"# row\n{row},{string},0.25\n" for row, string in enumerate(strings))
    for text in (weighted, json.dumps(strings), json.dumps(strings, indent=1)):
        assert read_strings(saved("# note\n" * 50 + text)) == strings
    np.save(stream := io.BytesIO(), strings)
    assert read_strings(saved(stream.getvalue())).tolist() == strings
    counts = {beta + alpha: 1 for alpha in STRINGS for beta in STRINGS[:4]}
    scalars = {key: np.int64(1) for key in counts}
    for text in (json.dumps(counts), repr(scalars), repr(counts).replace(",", ", # a, b\n")):
        assert read_counts(saved(text)) == counts
    rng = np.random.default_rng(0)
    h1, eri = random_h1(rng, 6), random_eri(rng, 6)
    lines = [*eri_lines(eri, lambda *indices: True), *h1_lines(h1), line(0.0)]
    np.testing.assert_array_equal(read_fcidump(saved(fcidump("NORB=6", lines))).eri_full(), eri)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("000000011111", "mixed electron counts"),
        ("1111", "wrong width"),
        ("000000001111 000000010111", "second string"),
        ("# beta\n" + "# note\n" * 99 + "000000001111", "section of beta"),
        ("#" * 401, "too long"),
    ],
    ids=lambda value: value[:12],
)
def test_a_fault_in_a_late_block_has_its_line(saved, rest, cause):
    with pytest.raises(ValueError, match=f"line {len(STRINGS) + 1}: .*{cause}"):
        read_strings(saved(TEXT + b"\n" + rest.encode()))


@pytest.mark.usefixtures("small")
def test_two_long_lists_are_refused(saved):
    with pytest.raises(ValueError, match="line 2: a second list"):
        read_strings(saved(f"{json.dumps(STRINGS)}\n{json.dumps(STRINGS)}"))


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as file:
        for name, data in members.items():
            file.writestr(f"{name}.npy", data)
    return stream.getvalue()


def test_archives_are_judged_by_their_headers(saved):
    def zeros(*shape):
        return array_header("<f8", shape) + np.zeros(shape).tobytes()

    good = {"h1": zeros(2, 2), "eri": zeros(2, 2, 2, 2), "constant": zeros()}
    unread = {"other": array_header("<f8", (1 << 50,))}
    assert read_fcidump(saved(gzip.compress(zipped(good | unread)))).norb == 2
    for name, data, cause in [
        ("h1", array_header("<f8", (1 << 20, 1 << 20)), "h1.npy.*the limit is 32,768"),
        ("eri", array_header("<f8", (1 << 40,)), "eri.npy.*the limit is 48"),
        ("constant", array_header("<f8", (1 << 40,)), "constant.npy.*the limit is 16"),
        ("eri", zeros(2, 2, 2, 2)[:-8], "cut short"),
        ("eri", bytes(1000), "not a readable NumPy file"),
    ]:
        with pytest.raises(ValueError, match=f"sample: .*{cause}"):
            read_fcidump(saved(zipped(good | {name: data})))
    with pytest.raises(ValueError, match="method that NumPy does not write"):
        read_fcidump(saved(zipped(good, zipfile.ZIP_BZIP2)))
