"""What the Triton kernels of every operator share."""

import triton
import triton.language as tl


def tile_count(rows: int, tile: int) -> int:
    """The number of tiles that cover the rows. Unlike `triton.cdiv`, it takes symbolic sizes."""
    return (rows + tile - 1) // tile


def padded_width(width: int) -> int:
    """The tile width that holds `width` columns: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (int(width) - 1).bit_length())


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """A matrix product in which float32 operands keep their precision, unlike in `tl.dot`."""
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def find_segments(offsets: tl.tensor, offset_count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The segment of each row, by binary search."""
    low = rows * 0
    span = tl.cast(offset_count - 1, tl.int32)
    while span > 1:
        half = span // 2
        low = tl.where(tl.load(offsets + low + half) <= rows, low + half, low)
        span -= half
    return low
