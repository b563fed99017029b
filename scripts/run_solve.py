#!/usr/bin/env python
"""`fulqrum-gpu solve`; with no input flags it solves the bundled water molecule."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from fulqrum_gpu.cli.main import main  # noqa: E402

flags = sys.argv[1:]
if not any(
    flag.startswith(("--fcidump", "--alpha-dets", "--beta-dets", "--counts")) for flag in flags
):
    water = ROOT / "examples" / "water"
    flags += ["--fcidump", str(water / "fcidump.txt"), "--alpha-dets", str(water / "alpha.txt")]
sys.argv[1:] = ["solve", *flags]
sys.exit(main())
