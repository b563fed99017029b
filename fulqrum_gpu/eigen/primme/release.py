"""Which PRIMME is built, and where the library is kept."""

import os
import platform
import sys
from pathlib import Path

VERSION = "3.2.3"
SHA256 = "adc241c41a01adbf34d9975b2c14f58374de001f8b155a573628e99c11f67b47"
BRIDGE_VERSION = 1  # raise it with any change under bridge/, so that older builds are not loaded
LIBRARY_NAME = f"libprimme-{VERSION}-bridge{BRIDGE_VERSION}-{platform.machine()}.so"
LIBRARY_VARIABLE = "FULQRUM_GPU_PRIMME"
BUILD_COMMAND = "fulqrum-gpu build-primme"


def library_folders() -> list[Path]:
    """The folders searched for a built library: this environment's, then the user's cache."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(sys.prefix, "lib", "fulqrum_gpu"), Path(cache, "fulqrum_gpu")]
