"""The lake's JSON files. Each starts with its format version, and ends with its checksum."""

import json
from typing import Any

from ctxunits.pipelines.shards.archive import checksum

_KEY = b', "checksum": "'


class UnknownVersion(Exception):
    """The file is sound, as far as this release can tell, but of another format."""


def encode_document(content: dict[str, Any], version: int) -> bytes:
    """Returns the file's bytes. The checksum is of all that stands before its key."""
    body = json.dumps({"format_version": version, **content}).encode()[:-1]
    return body + _KEY + checksum(body).encode() + b'"}'


def decode_document(data: bytes, newest: int) -> dict[str, Any]:
    """Returns the content, or raises `ValueError`. Release 0.1.0 wrote no checksum."""
    content = json.loads(data)
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError("it has no format version")
    version, stored = content.pop("format_version"), content.pop("checksum", None)
    if version not in range(1, newest + 1):
        raise UnknownVersion(f"format version {version}, but this release reads up to {newest}")
    if (stored or version > 1) and stored != checksum(data.rpartition(_KEY)[0]):
        raise ValueError("it fails its checksum")
    return content
