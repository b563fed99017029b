"""Launch shapes of the kernels of a list of determinants."""

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.devices.cuda_arguments import blocks_of
from fulqrum_gpu.devices.cuda_kernels import Kernel, load_kernel
from fulqrum_gpu.devices.lists import PRODUCT, SPREAD, ListKernels, Sides
from fulqrum_gpu.tables.list_items import ListItems, ListRows, ListShape
from fulqrum_gpu.tables.list_links import Elements, Singles

CACHED = 2048  # sums of a held row in shared memory
THREADS = 256  # in a block, unless shared memory leaves room for too few such blocks
ITEMS = 1 << 12, 1 << 16, 1 << 9  # the determinants of an item: mixed, beta and alpha
_MOST_THREADS = 1024
_RESERVED_SHARED = 1024  # by the driver, for each block
_WORD_STRINGS, _WORD_BYTES = 32, 8  # of a bitmap with its ranks


class CudaLists(ListKernels):
    def __init__(self, gpu: int, form: str, most_shared: int) -> None:
        self._gpu = gpu
        self._form = form
        self._shared = most_shared
        words = (most_shared - DOUBLE.itemsize * CACHED) // _WORD_BYTES
        self.shape = ListShape(_WORD_STRINGS * words, *ITEMS)

    def _kernel(self, file: str, name: str) -> Kernel:
        return load_kernel(self._gpu, self._form, file, name)

    def _launch_shape(
        self, kernel: Kernel, items: ListItems, sides: Sides
    ) -> tuple[tuple[int, int], tuple[int], int]:
        """A block for each item: the grid, the block, and its bytes of shared memory."""
        kernel.allow_shared(self._shared)
        words = 0 if sides.mode == SPREAD else blocks_of(items.widest, _WORD_STRINGS)
        shared = _WORD_BYTES * words + DOUBLE.itemsize * _room(sides)
        fitting = (self._shared + _RESERVED_SHARED) // (shared + _RESERVED_SHARED)
        threads = THREADS
        while threads * fitting < _MOST_THREADS:
            threads *= 2
        return (len(items.heads), 1), (threads,), shared

    def mixed(
        self,
        items: ListItems,
        rows: ListRows,
        partners: Singles,
        singles: Singles,
        integrals: Array,
        flip: float,
        sides: Sides,
    ) -> None:
        kernel = self._kernel("list", "list_mixed")
        kernel.launch(
            *self._launch_shape(kernel, items, sides), items=items.heads, starts=rows.starts,
            lengths=rows.lengths, columns=rows.columns, partners=partners.links,
            link_starts=singles.starts, links=singles.links, classes=singles.classes,
            integrals=integrals, labels=len(integrals), flip=float(flip), room=_room(sides),
            **sides._asdict(),
        )  # fmt: skip

    def beta(self, items: ListItems, rows: ListRows, elements: Elements, sides: Sides) -> None:
        kernel = self._kernel("list", "list_beta")
        kernel.launch(
            *self._launch_shape(kernel, items, sides), items=items.heads, starts=rows.starts,
            lengths=rows.lengths, columns=rows.columns, others=elements.others,
            values=elements.values, room=_room(sides), **sides._asdict(),
        )  # fmt: skip

    def alpha(self, items: ListItems, rows: ListRows, elements: Elements, sides: Sides) -> None:
        kernel = self._kernel("list", "list_alpha")
        kernel.launch(
            *self._launch_shape(kernel, items, sides), items=items.heads, columns=rows.columns,
            link_starts=elements.starts, others=elements.others, values=elements.values,
            room=_room(sides), **sides._asdict(),
        )  # fmt: skip

    def diagonal(
        self, energies: Array, closed: Array, constant: float, factor: float, x: Array, y: Array
    ) -> None:
        self._kernel("list", "list_diagonal").launch(
            (blocks_of(y.size, THREADS), 1), (THREADS,), n=y.size, energies=energies,
            n_energies=energies.size, closed=closed, n_closed=closed.size,
            constant=float(constant), factor=float(factor), x=x, y=y,
        )  # fmt: skip


def _room(sides: Sides) -> int:
    return CACHED if sides.mode == PRODUCT else 0
