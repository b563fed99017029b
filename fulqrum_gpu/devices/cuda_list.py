"""Launch shapes of the kernels of a list of determinants."""

from typing import NamedTuple

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.devices.cuda_arguments import blocks_of
from fulqrum_gpu.devices.cuda_kernels import Kernel, load_kernel
from fulqrum_gpu.devices.lists import PRODUCT, SPREAD, ListKernels, Sides
from fulqrum_gpu.tables.list_elements import Elements, Source
from fulqrum_gpu.tables.list_items import ListItems, ListRows, ListShape
from fulqrum_gpu.tables.list_links import Pairing, Singles


class Block(NamedTuple):
    """Of one term's kernel."""

    determinants: int  # of an item
    cached: int  # sums of the held row in shared memory, which takes them from the L1 cache
    threads: int  # unless shared memory leaves room for too few such blocks

    def room(self, sides: Sides) -> int:
        """The sums that it keeps there."""
        return self.cached if sides.mode == PRODUCT else 0


MIXED, BETA, ALPHA = Block(1 << 12, 256, 256), Block(1 << 16, 2048, 512), Block(1 << 9, 1024, 256)
MANY_LINKS = 24  # of an alpha string in one class, on average
_WARP, _THREADS, _MOST_THREADS = 32, 256, 1024
_RESERVED_SHARED = 1024  # by the driver, for each block
_WORD_STRINGS, _WORD_BYTES = 32, 8  # of a bitmap with its ranks


class CudaLists(ListKernels):
    def __init__(self, gpu: int, form: str, most_shared: int) -> None:
        self._gpu = gpu
        self._form = form
        self._shared = most_shared
        blocks = MIXED, BETA, ALPHA
        words = (most_shared - DOUBLE.itemsize * max(b.cached for b in blocks)) // _WORD_BYTES
        self.shape = ListShape(_WORD_STRINGS * words, *(b.determinants for b in blocks))

    def _kernel(self, file: str, name: str) -> Kernel:
        return load_kernel(self._gpu, self._form, file, name)

    def _launch_shape(
        self, kernel: Kernel, block: Block, items: ListItems, sides: Sides
    ) -> tuple[tuple[int, int], tuple[int], int]:
        """A block for each item: the grid, the block, and its bytes of shared memory."""
        kernel.allow_shared(self._shared)
        words = 0 if sides.mode == SPREAD else blocks_of(items.widest, _WORD_STRINGS)
        shared = _WORD_BYTES * words + DOUBLE.itemsize * block.room(sides)
        fitting = (self._shared + _RESERVED_SHARED) // (shared + _RESERVED_SHARED)
        threads = block.threads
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
        shape = self._launch_shape(kernel, MIXED, items, sides)
        many_links = len(singles.links) >= MANY_LINKS * len(singles.starts)
        kernel.launch(
            *shape, items=items.heads, starts=rows.starts,
            lengths=rows.lengths, columns=rows.columns, partners=partners.links,
            link_starts=singles.starts, links=singles.links, classes=singles.classes,
            integrals=integrals, labels=len(integrals), flip=float(flip), room=MIXED.room(sides),
            many_links=int(many_links), **sides._asdict(),
        )  # fmt: skip

    def beta(self, items: ListItems, rows: ListRows, elements: Elements, sides: Sides) -> None:
        kernel = self._kernel("list", "list_beta")
        shape = self._launch_shape(kernel, BETA, items, sides)
        kernel.launch(
            *shape, items=items.heads, starts=rows.starts,
            lengths=rows.lengths, columns=rows.columns, others=elements.others,
            values=elements.values, room=BETA.room(sides), **sides._asdict(),
        )  # fmt: skip

    def alpha(self, items: ListItems, rows: ListRows, elements: Elements, sides: Sides) -> None:
        kernel = self._kernel("list", "list_alpha")
        shape = self._launch_shape(kernel, ALPHA, items, sides)
        kernel.launch(
            *shape, items=items.heads, columns=rows.columns,
            link_starts=elements.starts, others=elements.others, values=elements.values,
            room=ALPHA.room(sides), **sides._asdict(),
        )  # fmt: skip

    def elements(self, source: Source, pairing: Pairing, table: Elements) -> None:
        singles, doubles, spin = source.singles, source.doubles, source.spin
        self._kernel("list_elements", "list_elements").launch(
            (blocks_of(_WARP * len(pairing.rows), _THREADS), 1), (_THREADS,), words=source.words,
            irreps=source.irreps, single_starts=singles.starts, single_members=singles.members,
            single_string_starts=singles.string_starts, single_of_string=singles.of_string,
            double_starts=doubles.starts, double_members=doubles.members,
            double_string_starts=doubles.string_starts, double_of_string=doubles.of_string,
            order=source.order, h1=spin.h1, eri=spin.eri, pair=spin.pair, norb=len(spin.h1),
            labels=len(spin.eri), rows=pairing.rows, n_rows=len(pairing.rows), keys=pairing.keys,
            bounds=pairing.bounds, starts=table.starts, others=table.others, values=table.values,
        )  # fmt: skip

    def diagonal(
        self, energies: Array, closed: Array, constant: float, factor: float, x: Array, y: Array
    ) -> None:
        self._kernel("list", "list_diagonal").launch(
            (blocks_of(y.size, _THREADS), 1), (_THREADS,), n=y.size, energies=energies,
            n_energies=energies.size, closed=closed, n_closed=closed.size,
            constant=float(constant), factor=float(factor), x=x, y=y,
        )  # fmt: skip
