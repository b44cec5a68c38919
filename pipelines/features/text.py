"""Text in any script as hashed tokens, with no vocabulary and no language to declare.

| text           | tokens                           |
| -------------- | -------------------------------- |
| `Iced  LATTE!` | iced, latte                      |
| `iPhone手机壳` | iphone, 手, 手机, 机, 机壳, 壳   |
"""

import numpy as np
import polars as pl
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from ctxunits.pipelines.shards.hashing import hash_ranges, text_buffers

_LETTER = r"[\p{L}\p{M}\p{N}]"
# Spaces do not part the words of these scripts, or, in Korean, a word from its endings.
_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
# The two marks that lengthen a kana belong to no script.
_UNSPACED = "[" + "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + r"\x{30FC}\x{3006}]"
_RUN = f"[{_UNSPACED}&&{_LETTER}]+"
_WORD = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}][{_LETTER}--{_UNSPACED}]*"
_PIECE = rf"{_RUN}|{_WORD}|\p{{Extended_Pictographic}}"


def hash_tokens(texts: pa.Array, max_length: int) -> pa.LargeListArray:
    """The hashes of each text's first `max_length` tokens. A null has none."""
    pieces = (
        pl.Series(texts, dtype=pl.String)
        .fill_null("")
        .str.normalize("NFKC")
        .str.to_lowercase()
        .str.extract_all(_PIECE)
        .rechunk()
        .to_arrow()
    )
    flat = pieces.flatten()
    text, bounds = text_buffers(flat)
    unspaced = pl.Series(flat, dtype=pl.String).str.contains(f"^{_UNSPACED}").to_numpy()
    counts = pieces.value_lengths().to_numpy()
    offsets, starts, ends = _cut_tokens(text, bounds, unspaced, counts, max_length)
    return pa.LargeListArray.from_arrays(offsets, hash_ranges(text, starts, ends))


@njit(cache=True, nogil=True)
def _cut_tokens(
    text: NDArray[np.uint8],
    bounds: NDArray[np.int64],
    unspaced: NDArray[np.bool_],
    counts: NDArray[np.int64],
    max_length: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """A word is one token. An unspaced run gives each character, and each pair of neighbours."""
    room = min(len(text), len(counts) * max_length)
    starts, ends = np.empty(room, np.int64), np.empty(room, np.int64)
    offsets = np.zeros(len(counts) + 1, np.int64)
    token = first_piece = 0
    for row in range(len(counts)):
        full = token + max_length
        for piece in range(first_piece, first_piece + counts[row]):
            at, stop = bounds[piece], bounds[piece + 1]
            while at < stop and token < full:
                end = _next_character(text, at, stop) if unspaced[piece] else stop
                starts[token], ends[token] = at, end
                token += 1
                if end < stop and token < full:
                    starts[token], ends[token] = at, _next_character(text, end, stop)
                    token += 1
                at = end
        first_piece += counts[row]
        offsets[row + 1] = token
    return offsets, starts[:token], ends[:token]


@njit
def _next_character(text: NDArray[np.uint8], at: int, stop: int) -> int:
    at += 1
    while at < stop and text[at] & 0xC0 == 0x80:  # a continuation byte of UTF-8
        at += 1
    return at
