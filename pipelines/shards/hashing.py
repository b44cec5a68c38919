"""The id hash: XXH64 of the UTF-8 text with seed 42, which is Spark's `xxhash64` of a string."""

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from ctxunits.schemas.features import MISSING_ID

SEED = np.uint64(42)

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)


def hash_ids(ids: pa.Array | pa.ChunkedArray) -> NDArray[np.int64]:
    """The hash of each text, or `MISSING_ID` for a null. Any Arrow string type will do."""
    if isinstance(ids, pa.ChunkedArray):
        if ids.num_chunks == 1:
            return hash_ids(ids.chunk(0))
        return np.concatenate([np.empty(0, np.int64), *map(hash_ids, ids.chunks)])
    if ids.null_count == len(ids):
        return np.full(len(ids), MISSING_ID, np.int64)
    if pa.types.is_dictionary(ids.type):
        hashes: NDArray[np.int64] = hash_ids(ids.dictionary)[ids.indices.fill_null(0).to_numpy()]
    else:
        text, offsets = text_buffers(ids)
        hashes = hash_ranges(text, offsets[:-1], offsets[1:])
    if ids.null_count:
        hashes[ids.is_null().to_numpy(zero_copy_only=False)] = MISSING_ID
    return hashes


def hash_id(text: str) -> int:
    return int(hash_ids(pa.array([text]))[0])


def text_buffers(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The UTF-8 bytes of an array of strings, and the offsets of each string in them."""
    texts = texts if texts.type == pa.large_string() else texts.cast(pa.large_string())
    _, offsets, text = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    letters = np.frombuffer(text or b"", np.uint8)
    # Numba compiles apart for writable and read-only arrays, and Arrow's buffers come as either.
    bounds.flags.writeable = letters.flags.writeable = False
    return letters, bounds


@njit(cache=True, nogil=True)
def hash_ranges(
    text: NDArray[np.uint8], starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The hash of each `text[start:end]`."""
    hashes = np.empty(len(starts), np.uint64)
    for row in range(len(starts)):
        hashes[row] = _xxh64(text, np.uint64(starts[row]), np.uint64(ends[row]))
    return hashes.view(np.int64)


# Places are unsigned below: Numba then skips its check for negative indexes, and LLVM merges the
# byte loads of `_read` into one.


@njit(inline="always")
def _xxh64(text: NDArray[np.uint8], start: np.uint64, end: np.uint64) -> np.uint64:
    at = start
    state = SEED + _PRIME_5
    if end - start >= np.uint64(32):
        a, b, c, d = SEED + _PRIME_1 + _PRIME_2, SEED + _PRIME_2, SEED, SEED - _PRIME_1
        while end - at >= np.uint64(32):
            a = _round(a, _read(text, at, 8))
            b = _round(b, _read(text, at + np.uint64(8), 8))
            c = _round(c, _read(text, at + np.uint64(16), 8))
            d = _round(d, _read(text, at + np.uint64(24), 8))
            at += np.uint64(32)
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(np.uint64(0), lane)) * _PRIME_1 + _PRIME_4
    state += end - start
    while end - at >= np.uint64(8):
        state = _rotate(state ^ _round(np.uint64(0), _read(text, at, 8)), 27) * _PRIME_1 + _PRIME_4
        at += np.uint64(8)
    if end - at >= np.uint64(4):
        state = _rotate(state ^ _read(text, at, 4) * _PRIME_1, 23) * _PRIME_2 + _PRIME_3
        at += np.uint64(4)
    while at < end:
        state = _rotate(state ^ _read(text, at, 1) * _PRIME_5, 11) * _PRIME_1
        at += np.uint64(1)
    state = (state ^ state >> np.uint64(33)) * _PRIME_2
    state = (state ^ state >> np.uint64(29)) * _PRIME_3
    return state ^ state >> np.uint64(32)


@njit
def _read(text: NDArray[np.uint8], at: np.uint64, size: int) -> np.uint64:
    """A little-endian integer of `size` bytes."""
    value = np.uint64(0)
    for byte in range(size):
        value |= np.uint64(text[at + np.uint64(byte)]) << np.uint64(8 * byte)
    return value


@njit
def _round(state: np.uint64, lane: np.uint64) -> np.uint64:
    rotated: np.uint64 = _rotate(state + lane * _PRIME_2, 31)
    return rotated * _PRIME_1


@njit
def _rotate(value: np.uint64, bits: int) -> np.uint64:
    return value << np.uint64(bits) | value >> np.uint64(64 - bits)
