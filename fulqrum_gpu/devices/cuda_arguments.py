"""What the launches of FP64 and short kernels have in common."""

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.tables.diagonal import Diagonal


def blocks_of(n: int, size: int) -> int:
    """How many of that size cover n."""
    return -(-n // size)


def row_stride(matrix: Array) -> int:
    """In elements."""
    return matrix.strides[0] // matrix.itemsize


def diagonal_arguments(diagonal: Diagonal) -> dict[str, object]:
    """The parameters of a kernel that computes the diagonal."""
    return {
        "of_rows": diagonal.rows,
        "of_columns": diagonal.columns,
        "fields": diagonal.fields,
        "field_stride": diagonal.fields.shape[1],
        "terms": diagonal.terms,
        "n_terms": len(diagonal.terms),
        "rows": len(diagonal.rows),
        "columns": len(diagonal.columns),
    }
