"""The specification of `tally`: every key that is asked for against every row."""

from torch import Tensor


def reference_tally(keys: Tensor, marks: Tensor, asked: Tensor) -> Tensor:
    holds = asked[:, :, None] == keys[:, None, :]
    return (holds[..., None] & marks).sum(2).int()
