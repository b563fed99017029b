"""Compile PRIMME's pinned release into one library for the host and the GPU.

Only a C compiler is needed: the files under bridge/ take the place of BLAS, LAPACK and CUDA.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fulqrum_gpu.eigen.primme import release

_BRIDGE = Path(__file__).with_name("bridge")
_FLAGS = (
    "-std=gnu11",
    "-O1",  # the work is in BLAS
    "-fPIC",
    "-w",
    "-DNDEBUG",
    "-DF77UNDERSCORE",
    "-DPRIMME_WITH_CUBLAS",
    "-DPRIMME_WITHOUT_FLOAT",
    "-DTEMPLATE_TYPES",  # skips PRIMME's loop over 18 number types; we name two instead
    f"-DBRIDGE_VERSION={release.BRIDGE_VERSION}",
)
_HOST_ONLY = {"blaslapack", "memman", "primme_interface", "wtime"}
_UNUSED = {"magma_wrapper", "primme_f77"}


def build_primme(
    source: str | os.PathLike[str] | None = None, output: str | os.PathLike[str] | None = None
) -> Path:
    """Build the library and return its path.

    `source` is a copy of the release's archive; without it pip fetches one. `output` is a folder;
    the default is the first writable one that the loader searches.
    """
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(f"no C compiler: {compiler[0]} is not on PATH; install gcc or set CC")
    folder = _writable(release.library_folders() if output is None else [Path(output)])
    with tempfile.TemporaryDirectory(prefix="primme-") as name:
        work = Path(name)
        _unpack(_download(work) if source is None else Path(source), work)
        objects = _compile(compiler, work)
        # Linked beside its target and then renamed, so that no process loads half a library.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            staged = Path(staging, release.LIBRARY_NAME)
            link = ["-shared", "-Wl,-Bsymbolic,--no-undefined", "-o", str(staged), *objects, "-lm"]
            _run([*compiler, *link], work, "linking PRIMME failed")
            return staged.replace(folder / release.LIBRARY_NAME)


def _writable(folders: list[Path]) -> Path:
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            continue
        if os.access(folder, os.W_OK):
            return folder.resolve()
    raise ValueError(f"cannot write the library to {' or '.join(map(str, folders))}")


def _download(work: Path) -> Path:
    (work / "pin.txt").write_text(f"primme=={release.VERSION} --hash=sha256:{release.SHA256}\n")
    options = ["--no-deps", "--no-binary=primme", "--require-hashes", "-r", "pin.txt", "-d", "."]
    failure = (
        "pip could not fetch PRIMME; with no network, pass a copy of "
        f"primme-{release.VERSION}.tar.gz as --source"
    )
    _run([sys.executable, "-m", "pip", "download", "--quiet", *options], work, failure)
    return next(work.glob("*.tar.gz"))


def _unpack(archive: Path, work: Path) -> None:
    try:
        content = archive.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the PRIMME archive {archive}: {error.strerror}") from None
    digest = hashlib.sha256(content).hexdigest()
    if digest != release.SHA256:
        raise ValueError(
            f"{archive} is not primme-{release.VERSION}.tar.gz: "
            f"its SHA-256 is {digest}, not {release.SHA256}"
        )
    prefix = f"primme-{release.VERSION}/src/primme/"
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        for member in tar:
            if member.name.startswith(prefix) and (stream := tar.extractfile(member)):
                target = work / member.name.removeprefix(prefix)
                target.parent.mkdir(exist_ok=True)
                target.write_bytes(stream.read())


def _compile(compiler: list[str], work: Path) -> list[str]:
    base = [*compiler, *_FLAGS, "-Iinclude", f"-I{_BRIDGE}", "-c"]
    jobs = {"bridge.o": [*base, str(_BRIDGE / "bridge.c")]}
    for path in sorted([*work.glob("eigs/*.c"), *work.glob("linalg/*.c")]):
        if path.stem in _UNUSED:
            continue
        for kind in ["DOUBLE"] if path.stem in _HOST_ONLY else ["DOUBLE", "DOUBLE_CUBLAS"]:
            unit = [f"-DUSE_{kind}", "-include", "settings.h", str(path.relative_to(work))]
            jobs[f"{path.stem}.{kind}.o"] = [*base, *unit]

    def compile_one(name: str) -> None:
        _run([*jobs[name], "-o", name], work, "compiling PRIMME failed")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_one, jobs))
    return list(jobs)


def _run(command: list[str], folder: Path, failure: str) -> None:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{failure}:\n{done.stderr.strip()[-2000:]}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command; the status is 2 for bad input and 1 for a failed build."""
    parser = argparse.ArgumentParser(
        prog=release.BUILD_COMMAND,
        description=f"Build PRIMME {release.VERSION} for the host and the GPU, and print its path.",
    )
    parser.add_argument(
        "--source", metavar="TARBALL", help=f"a local primme-{release.VERSION}.tar.gz"
    )
    parser.add_argument("--output", metavar="DIR", help="default: inside this Python environment")
    args = parser.parse_args(argv)
    try:
        path = build_primme(args.source, args.output)
    except (ValueError, RuntimeError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    print(path)
    if path.parent not in [folder.resolve() for folder in release.library_folders()]:
        print(f"To use it, set {release.LIBRARY_VARIABLE}={path}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
