"""What the padded forms of segment attention share.

Shapes: B segments, padded to M queries and N keys.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Padded(NamedTuple):
    """Where some segments' queries or keys lie. Padding repeats a segment's last row."""

    rows: Tensor  # [B, M]
    from_end: Tensor  # [B, M]: 0 at a segment's last row, negative in its padding

    def or_spare(self, spare: int) -> Tensor:
        """The row of each place, with the row `spare` for every place that is padding."""
        return torch.where(self.from_end >= 0, self.rows, spare)


def pad(offsets: Tensor, segments: Tensor, read_width: Callable[[Tensor], int] = int) -> Padded:
    """Pads these segments to one width, which `read_width` gives from the longest's length."""
    starts, lasts = offsets[segments, None], offsets[segments + 1, None] - 1
    width = read_width((lasts - starts).max() + 1)
    rows = starts + torch.arange(width, device=offsets.device)
    return Padded(rows.minimum(lasts), lasts - rows)


def visible_keys(queries: Padded, keys: Padded, window: int | None) -> Tensor:
    """The mask for SDPA: [B, 1, 1, N], or with a window [B, 1, M, N]."""
    visible = keys.from_end[:, None, None, :] >= 0
    if window is None:
        return visible
    lag = keys.from_end[:, None, None, :] - queries.from_end[:, None, :, None]
    return visible & (lag >= 0) & (lag < window)
