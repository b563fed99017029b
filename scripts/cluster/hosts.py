"""Two test hosts, joined by a veth pair and to nothing else.

Each has its own network and host name. They share one private set of process ids and mounts, so the
kernel kills all that runs on them when its first process ends, and that one ends with this program,
however this ends.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
ADDRESSES = {"fq-a": "192.168.77.1", "fq-b": "192.168.77.2"}
LINK = "veth0"
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"  # without a virtual environment's mpirun
LIMIT_SECONDS = 240  # of any one wait; a first run compiles the kernels on every rank
_FOREIGN = ("SLURM", "SBATCH", "SRUN", "SALLOC", "OMPI", "PMI", "MPI", "FQ_")
# Names are looked up in the hosts' own file alone, and never by DNS.
_BOOT = """
set -e
mount --no-mtab --bind "$1/hosts" /etc/hosts
mount --no-mtab --bind "$1/nsswitch.conf" /etc/nsswitch.conf
mount --no-mtab -t tmpfs tmpfs /dev/shm
echo up
read -r
"""
_Found = TypeVar("_Found")


class Failure(Exception):
    """What a check has found wrong."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


def until(found: Callable[[], _Found], what: str, seconds: float = LIMIT_SECONDS) -> _Found:
    """Poll for a true value."""
    end = time.monotonic() + seconds
    while not (value := found()):
        require(time.monotonic() < end, f"waited {seconds:g} s for {what}")
        time.sleep(0.05)
    return value


def _namespace(host: str) -> str:
    return f"{host}-{os.getpid()}"


def _output(command: list[str], env: dict[str, str], name: str) -> str:
    done = subprocess.run(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=LIMIT_SECONDS,
    )
    require(done.returncode == 0, f"{name}: {done.stderr.strip()}")
    return done.stdout.strip()


def _ip(*words: str) -> str:
    return _output(["ip", *words], {"PATH": PATH}, f"ip {' '.join(words)}")


def _remove(namespace: str) -> None:
    with suppress(Failure):  # it may not have been made
        _ip("netns", "delete", namespace)


def _environment(folder: Path) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    if ROOT.stat().st_uid:  # root's files would keep the checkout's owner from using its caches
        kept |= {"NUMBA_CACHE_DIR": str(folder.parent / "numba"), "PYTHONDONTWRITEBYTECODE": "1"}
    return kept | {
        "PATH": f"{folder / 'bin'}:{PATH}",
        "MPI4PY_LIBMPI": "libmpi.so.40",  # Open MPI's, also beside the mpich wheel
        "SLURM_CONF": str(folder / "slurm.conf"),
        "FQ_DIST_BACKEND": "host_mpi",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader,tcp",
        "OMPI_MCA_mpi_yield_when_idle": "1",
    }


def write_script(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


class Process:
    """A command on a host. Its output goes to files."""

    def __init__(self, words: list[str], folder: Path, environment: dict[str, str]) -> None:
        number = len(list(folder.glob("*.out")))
        self._out, self._err = folder / f"{number}.out", folder / f"{number}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self._process = subprocess.Popen(
                words,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def out(self) -> str:
        return self._out.read_text(errors="replace")

    @property
    def log(self) -> str:
        return self._err.read_text(errors="replace")

    def ended(self) -> bool:
        return self._process.poll() is not None

    def wait(self, seconds: float = LIMIT_SECONDS) -> int:
        until(self.ended, "the command to end", seconds)
        return self._process.returncode

    def succeed(self) -> "Process":
        require(self.wait() == 0, f"exit status {self._process.returncode}")
        return self


@contextmanager
def _enclosure(folder: Path) -> Iterator[Path]:
    """Namespaces for process ids and mounts, as a folder in /proc."""
    apart = ["--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with subprocess.Popen(
        ["unshare", *apart, "bash", "-c", _BOOT, "boot", str(folder)],
        env={"PATH": PATH},
        stdin=subprocess.PIPE,  # closed on leaving, which ends the first process
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as holder:
        require(holder.stdout.readline() == b"up\n", "the namespaces cannot be made")
        yield Path(f"/proc/{holder.pid}/ns")


class Host:
    def __init__(self, name: str, folder: Path, enclosure: Path) -> None:
        self.name, self.folder, self._enclosure = name, folder, enclosure
        self.namespace = _namespace(name)
        (folder / name).mkdir()
        #: Runs a command on this host, from either host.
        self.enter = [
            *("ip", "netns", "exec", self.namespace),
            *("unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name),
            *("env", f"--chdir={folder}", f"TMPDIR={folder / name}"),
        ]

    def _command(self, words: tuple[object, ...]) -> list[str]:
        spaces = {"mount": "mnt", "ipc": "ipc", "pid": "pid_for_children"}
        inside = [f"--{kind}={self._enclosure / name}" for kind, name in spaces.items()]
        return ["nsenter", *inside, *self.enter, *map(str, words)]

    def start(self, *words: object, **env: str) -> Process:
        return Process(self._command(words), self.folder, _environment(self.folder) | env)

    def run(self, *words: object) -> str:
        """The output of a short command."""
        return _output(self._command(words), _environment(self.folder), " ".join(map(str, words)))

    def ranks(self) -> dict[int, int]:
        """The process id, as seen from outside, of each living rank on this host."""
        found = {}
        for pid in map(int, _ip("netns", "pids", self.namespace).split()):
            with suppress(OSError):
                settings = Path(f"/proc/{pid}/environ").read_bytes()
                if rank := re.search(rb"(?:^|\0)PMIX_RANK=(\d+)", settings):
                    found[int(rank[1])] = pid
        return found

    def ip(self, *words: str) -> str:
        return _ip("-netns", self.namespace, *words)

    def received(self) -> int:
        """The bytes that have come from the other host."""
        (link,) = json.loads(self.ip("-json", "-stats", "link", "show", LINK))
        return link["stats64"]["rx"]["bytes"]


@contextmanager
def two_hosts(folder: Path) -> Iterator[tuple[Host, Host]]:
    """They share `folder`, and have the checkout's `fulqrum-gpu` on their PATH."""
    named = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{named}")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    write_script(folder / "bin" / "fulqrum-gpu", f'exec "{sys.executable}" -m fulqrum_gpu "$@"')
    with ExitStack() as stack:
        for namespace in map(_namespace, ADDRESSES):
            stack.callback(_remove, namespace)
            _ip("netns", "add", namespace)
        enclosure = stack.enter_context(_enclosure(folder))
        a, b = (Host(name, folder, enclosure) for name in ADDRESSES)
        a.ip("link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", b.namespace)
        for host in (a, b):
            host.ip("address", "add", f"{ADDRESSES[host.name]}/24", "dev", LINK)
            host.ip("link", "set", "lo", "up")
            host.ip("link", "set", LINK, "up")
        yield a, b
