"""Reads the files of runs and bundles back, and notices any damage."""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash

from ctxunits.schemas.errors import InputError

_MISMATCH = "it does not match its checksum"


class DamagedError(InputError):
    """A stored file is missing, or is not what was written."""

    def __init__(self, file: Path, cause: str = _MISMATCH) -> None:
        super().__init__(file, cause)

    def __str__(self) -> str:
        return "{}: damaged ({})".format(*self.args)


def file_checksum(file: Path) -> str:
    with _reading(file), file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


def json_checksum(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def with_checksum(content: dict[str, Any]) -> dict[str, Any]:
    """The content with its own checksum added, which `read_json` checks and takes out again."""
    return content | {"checksum": json_checksum(content)}


def read_json(file: Path, checksum: str | None = None) -> dict[str, Any]:
    """The object in a file, checked against this checksum, or else against any that it holds."""
    with _reading(file):
        content = dict(json.loads(file.read_bytes()))
    expected = checksum or content.pop("checksum", None)
    if expected not in (None, json_checksum(content)):
        raise DamagedError(file)
    return content


def check_zip(file: Path) -> None:
    """Checks each member of a file that torch wrote against its CRC, which torch never does."""
    with _reading(file), zipfile.ZipFile(file) as archive:
        # torch would skip a member that is marked as a folder, and use whatever is in memory.
        if archive.testzip() or any(member.external_attr & 0x10 for member in archive.infolist()):
            raise DamagedError(file)
        torch._C.PyTorchFileReader(str(file))  # It reads fields of the index that Python skips.


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except DamagedError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(file, "it is missing") from None
    except PermissionError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except Exception as error:  # A parser may raise anything on damaged bytes.
        raise DamagedError(file, str(error).partition("\n")[0][:100]) from error
