"""An S3 server on loopback that counts the requests it gets, and their bytes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import s3fs

from tests.stores.servers import s3_server

BUCKET = "benchmark"


@contextmanager
def counting_s3() -> Iterator[Counter[str]]:
    """Points this process and its children at the server, and gives its running counts."""
    with s3_server() as front:
        s3fs.S3FileSystem().mkdir(BUCKET)
        yield front.counts
