"""Tar members as bytes. Shards are put together by hand so that each span's place is known."""

import tarfile
from collections.abc import Mapping

import pyarrow as pa
import xxhash

END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def pack_members(key: str, members: Mapping[str, bytes]) -> bytes:
    parts = []
    for name, data in members.items():
        header = tarfile.TarInfo(f"{key}.{name}")
        header.size = len(data)
        parts += [header.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    return b"".join(parts)


def unpack_members(span: bytes) -> dict[str, pa.Buffer]:
    buffer = pa.py_buffer(span)
    with tarfile.open(fileobj=pa.BufferReader(buffer), mode="r:") as archive:
        return {
            member.name.partition(".")[2]: buffer.slice(member.offset_data, member.size)
            for member in archive
        }


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)
