"""What the operators on a list of determinants ask of a device."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.list_elements import Elements, Source
from fulqrum_gpu.tables.list_items import ListItems, ListRows, ListShape
from fulqrum_gpu.tables.list_links import Pairing, Singles

#: What is done where a link of value h joins a held determinant i and one, j, that seeks it.
#:     PRODUCT   y_i += h x_j and y_j += h x_i
#:     SPREAD    y_i += h x_j, where the held rows are those of a dense matrix
#:     DENSITY   h += x_i x_j, with the links' signs: the table of values is the output
PRODUCT, SPREAD, DENSITY = range(3)


class Sides(NamedTuple):
    """The vectors of the held rows, and of those that seek. Each begins at its place `first`."""

    mode: int
    held_x: np.ndarray
    held_y: np.ndarray
    held_first: int
    x: np.ndarray
    y: np.ndarray
    first: int


class ListKernels(ABC):
    """The terms of H between different determinants, and the diagonal."""

    shape: ListShape

    @abstractmethod
    def mixed(
        self,
        items: ListItems,
        rows: ListRows,
        partners: Singles,
        singles: Singles,
        integrals: np.ndarray,
        flip: float,
        sides: Sides,
    ) -> None:
        """The sum of integrals[rs, pq] E'^alpha_pq E'^beta_rs, plus flip E^alpha_qp E^beta_pq.

        The second is over p != q, and the integrals may be empty. DENSITY also meets each
        determinant with itself.
        """

    @abstractmethod
    def beta(self, items: ListItems, rows: ListRows, elements: Elements, sides: Sides) -> None:
        """H_beta, which joins determinants of one alpha string."""

    @abstractmethod
    def alpha(self, items: ListItems, rows: ListRows, elements: Elements, sides: Sides) -> None:
        """H_alpha, which joins those of one row."""

    @abstractmethod
    def elements(self, source: Source, pairing: Pairing, table: Elements) -> None:
        """Fill the rows of the table for which its starts leave room."""

    @abstractmethod
    def diagonal(
        self,
        energies: np.ndarray,
        closed: np.ndarray,
        constant: float,
        factor: float,
        x: np.ndarray,
        y: np.ndarray,
    ) -> None:
        """y += (energies + constant + factor closed) x. Either array may be empty."""
