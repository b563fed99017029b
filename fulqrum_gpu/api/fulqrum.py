"""The entry point of Fulqrum's GPU module that takes its strings from the operator."""

from typing import Any

from fulqrum_gpu.api.tile import TileGPUResidentHamiltonian
from fulqrum_gpu.formats.fulqrum import is_fulqrum
from fulqrum_gpu.model.checks import require_choice


def DistributedMPIGPUHamiltonian(
    hsub: object, layout: str = "tile_resident", **kwargs: Any
) -> TileGPUResidentHamiltonian:
    """The tiled operator on the subspace of a fulqrum SubspaceHamiltonian. Collective.

    The subspace must be a product of half strings. Keywords go to TileGPUResidentHamiltonian.
    """
    require_choice("layout", layout, ("tile_resident",))
    if not is_fulqrum(hsub):
        raise ValueError(
            f"expected a fulqrum SubspaceHamiltonian, not {type(hsub).__name__}; "
            "TileGPUResidentHamiltonian takes a MolecularHamiltonian with its strings"
        )
    return TileGPUResidentHamiltonian(hsub, None, None, **kwargs)
