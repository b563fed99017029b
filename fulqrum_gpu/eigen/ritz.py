"""What an iterative solver hands back."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Ritz:
    """The solver's best pairs; `vectors` is (nroots, n_local) and lives on the device."""

    values: np.ndarray
    vectors: Any
    residual_norms: np.ndarray
    matvecs: int
    converged: bool
