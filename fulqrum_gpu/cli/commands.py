"""The commands, and how errors become exit statuses."""

import argparse
import gc
import importlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from fulqrum_gpu import interrupts
from fulqrum_gpu.cli.report import own_standard_output
from fulqrum_gpu.config import timeout_in
from fulqrum_gpu.log import configure_gpu_logging, log
from fulqrum_gpu.parallel.job import may_have_peers
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.team import Communicator, Team
from fulqrum_gpu.parallel.waiting import DEFAULT_TIMEOUT, note_meeting
from fulqrum_gpu.parallel.world import world

FAILED, BAD_INPUT = 1, 2
_COMMANDS = ("solve", "sqd", "show", "plan", "bench", "doctor")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leave the printing to rank 0."""
        raise ValueError(f"{message} (see {self.prog} --help)")


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"fulqrum_gpu.cli.{command}")


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    """It knows only the command that the words name, if they do, and so imports no other."""
    parser = _Parser(
        prog="fulqrum-gpu",
        description="Lowest eigenstates of a molecular Hamiltonian on chosen half strings.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name in [name for name in _COMMANDS if name in words[:1]] or _COMMANDS:
        module = _module(name)
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        text = "this process alone, whatever launcher is around it"
        command.add_argument("--single", action="store_true", help=text)
    commands.add_parser("build-primme", help="Build the PRIMME library, for host and GPU.")
    return parser


def _show_warning(message: object, *_: object, **__: object) -> None:
    log.warning("warning: %s", message)


def _communicator(words: Sequence[str], args: argparse.Namespace | None) -> Communicator:
    """Without a launcher no MPI starts: that takes half a second, and can fail on a login node."""
    backend = getattr(args, "backend", None) or os.environ.get("FQ_DIST_BACKEND", "")
    needed = may_have_peers() or backend.strip().lower() == "cuda_mpi"
    alone = not needed or "--single" in words or "plan" in words[:1]
    return LocalComm() if alone else world(timeout_in(None) or DEFAULT_TIMEOUT)


def run(words: list[str], *, own_process: bool) -> int:
    """The exit status of a command."""
    if words[:1] == ["--single"]:
        words = [*words[1:], "--single"]
    if words[:1] == ["build-primme"]:
        from fulqrum_gpu.eigen.primme import build

        status = build.main([word for word in words[1:] if word != "--single"])
        return interrupts.STATUS if interrupts.noted() else status
    args = refusal = None
    try:
        args = _parser(words).parse_args(words)
    except ValueError as error:
        refusal = error
    if own_process:
        gc.freeze()  # no collection need visit the imported modules again
    try:
        comm = _communicator(words, args)
    except RuntimeError as error:
        if words[:1] == ["doctor"]:
            return _module("doctor").run_without_mpi(str(error))
        print(f"fulqrum-gpu: error: {refusal or error}", file=sys.stderr)
        return BAD_INPUT if refusal else FAILED
    note_meeting(comm.Get_size())  # a command leaves no rank any work of its own
    team = Team(comm)
    mode = getattr(args, "log", "summary")
    configure_gpu_logging(mode)
    if team.rank and mode in ("quiet", "summary"):
        log.setLevel(logging.ERROR)
    try:
        with own_standard_output(), warnings.catch_warnings(), team.together():
            warnings.showwarning = _show_warning
            if args is None:
                raise ValueError(refusal)
            return _module(args.command).run(args, comm, team)
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        if team.rank == 0:
            print(f"fulqrum-gpu: error: {error}", file=sys.stderr, flush=True)
        return BAD_INPUT if isinstance(error, ValueError) else FAILED
    except KeyboardInterrupt:
        return interrupts.STATUS
    except Exception:
        if team.rank == 0:
            traceback.print_exc()
        return FAILED
