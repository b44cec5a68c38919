"""One way to reach a disk, an object store or HDFS, which evens out their clients' differences.

It needs only fsspec, and the client of the store that a URL names.
"""

import os
import random
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from ctxunits.schemas.errors import AccessDenied, ConfigError, StoreError
from ctxunits.schemas.urls import refuse_secret, with_lower_scheme, without_secrets

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("abfs", "abfss", "az"), "azure"),
}
"""The schemes of object stores, each with the extra that installs its client."""
_CREATE_PAUSES = (0.1, 0.4, 1.6, 6.4)
_CLAIM_LIFE = timedelta(seconds=10)


class Entry(NamedTuple):
    """What a store says of a file or a folder."""

    size: int
    written: datetime
    """The present, if the store does not say."""
    version: str
    """Changes when the contents do. It is empty if the store gives nothing that does."""
    is_folder: bool = False


class Filesystem:
    """The store behind a path or URL. Tasks, forked workers and threads may share it.

    Its methods take the store's own names, such as `root`. A file that is not there raises
    `FileNotFoundError`. Any other failure is a `StoreError`, once the client's retries are spent.
    """

    def __init__(self, url: str, options: dict[str, Any] | None = None) -> None:
        try:
            refuse_secret(url)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        url = with_lower_scheme(url)
        self.scheme: str = fsspec.utils.get_protocol(url)
        self.is_local = self.scheme in ("file", "local")
        self.is_object_store = self.scheme in _EXTRAS
        # Only the start goes to the client's parser, which would end a path at a `?` or a `#`.
        split = None if "::" in url else re.fullmatch(r"(\w+://[^/]*)(.*)", url, re.DOTALL)
        self._start, rest = split.groups() if split and not self.is_local else (url, "")
        # Cached listings would hide a day that another process has published since.
        self._options = {"use_listings_cache": False, **(options or {})}
        client, start = self._connect()
        self._clients, self._start_name = {os.getpid(): client}, start.rstrip("/")
        self.root: str = self._start_name + rest.rstrip("/")
        if self.is_local:
            self._start, self._start_name = "file://" * ("://" in url), ""

    def _connect(self) -> tuple[Any, str]:
        try:
            client, name = fsspec.url_to_fs(self._start, **self._options)
        except Exception as error:
            cause = _describe(error)
            if isinstance(error, ImportError) and self.is_object_store:
                cause = f"its client is missing; install ctxunits[{_EXTRAS[self.scheme]}]"
            kind = ConfigError if isinstance(error, ImportError | ValueError) else StoreError
            raise kind(f"{self._start}: {cause}") from None
        # adlfs would follow a connection string to its account, whichever one the URL names.
        named = re.search(r"@(\w+)\.(dfs|blob)\.", self._start)
        if named and self.is_object_store and client.service_client.account_name != named[1]:
            raise ConfigError(f"{self._start}: the connection string is for another account")
        return client, name

    @property
    def client(self) -> Any:
        """The fsspec filesystem. A connection does not survive a fork, so each process has one."""
        process = os.getpid()
        if process not in self._clients:
            self._clients[process] = self._connect()[0]
        return self._clients[process]

    def url_of(self, name: str) -> str:
        """Returns a file's URL, with the scheme, host and account as they were given."""
        return self._start + name.removeprefix(self._start_name)

    def entry(self, name: str) -> Entry:
        with self._asking(name, "read"):
            return _entry(self.client.info(name))

    def look_for(self, name: str) -> Entry | None:
        """Returns None for what is not there, or what the caller has no right to see."""
        with suppress(FileNotFoundError, AccessDenied):
            return self.entry(name)
        return None

    def find(self, folder: str) -> dict[str, Entry]:
        """Lists the files at any depth below a folder, which need not exist."""
        if not self.is_object_store:
            # fsspec's own walk passes over a folder that fails, and would lose its files.
            found: dict[str, Entry] = {}
            for name, entry in self._list(folder).items():
                found |= self.find(name) if entry.is_folder else {name: entry}
            return found
        with suppress(FileNotFoundError), self._asking(folder, "listed"):
            # One flat listing, since an object store answers slowly for each folder.
            listed = self.client.find(folder, detail=True)
            below = _entries(listed.values(), folder) if isinstance(listed, dict) else {}
            # Some writers mark a folder with an empty object of the same name.
            folders = {name.rpartition("/")[0] for name in below}
            folders |= {one[: slash.start()] for one in folders for slash in re.finditer("/", one)}
            return {
                name: entry
                for name, entry in below.items()
                if not entry.is_folder and (entry.size or name not in folders)
            }
        return {}

    def require_bucket(self) -> None:
        """Raises if the bucket is not there. A caller with rights to only a folder cannot tell."""
        if self.is_object_store:
            try:
                with suppress(AccessDenied):
                    self.entry(self._start_name)
            except FileNotFoundError:
                raise FileNotFoundError(f"the bucket {self._start} does not exist") from None

    def files_in(self, folder: str) -> dict[str, Entry]:
        """Lists the files directly in a folder, which need not exist."""
        return {name: entry for name, entry in self._list(folder).items() if not entry.is_folder}

    def _list(self, folder: str) -> dict[str, Entry]:
        with suppress(FileNotFoundError), self._asking(folder, "listed"):
            return _entries(self.client.ls(folder, detail=True), folder)
        return {}

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Returns a file, or as much of a range as it holds."""
        try:
            with self._asking(name, "read"):
                if self.scheme != "hdfs":
                    return bytes(self.client.cat_file(name, start=start, end=stop))
                with self.client.open(name) as file:  # Its `cat_file` fails on a range from 0.
                    file.seek(start or 0)
                    return bytes(file.read(None if stop is None else stop - (start or 0)))
        except StoreError:
            # Stores refuse a range past the end, each in its own words, so the size decides.
            if start and start >= self.entry(name).size:
                return b""
            raise

    def write(self, name: str, data: bytes) -> None:
        """Writes a file so that readers see all of it or none, even after a crash."""
        with self._asking(name, "written"):
            if self.is_object_store:
                self.client.pipe_file(name, data)
                return
            with self._draft(name, data) as draft:
                self._rename(draft, name)

    def create(self, name: str, data: bytes) -> bool:
        """Writes a file unless it exists, and returns whether it did. Of rivals, only one does.

        No rival may have the same `data`, by which a write is known whose answer was lost.
        """
        pauses = iter(_CREATE_PAUSES)
        while True:
            try:
                with self._asking(name, "written"):
                    if self.is_object_store:
                        self.client.pipe_file(name, data, mode="create")
                    else:
                        self._claim(name, data)
                return True
            except StoreError:
                # Stores and clients word a failed condition in many ways, so the file decides.
                with suppress(FileNotFoundError):
                    return self.read(name) == data
                # A rival's write is under way, which S3 answers with a 409.
                if (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause * random.uniform(1, 2))

    def _claim(self, name: str, data: bytes) -> None:
        """Stands in for a conditional put. Of two drafts, the later one's writer sees the other."""
        with self._draft(name, data) as draft:
            listed = self.files_in(name.rpartition("/")[0])
            since = listed.pop(draft).written - _CLAIM_LIFE
            drafts = [other for other in listed if other.endswith(".partial")]
            for abandoned in (other for other in drafts if listed[other].written < since):
                self.remove(abandoned)  # If its writer was only slow, its rename now fails.
            if drafts or name in listed:
                raise FileExistsError("another writer is at work in its folder")
            self._rename(draft, name)

    @contextmanager
    def _draft(self, name: str, data: bytes) -> Iterator[str]:
        """Writes the data beside the file, under a hidden name that is gone afterwards."""
        folder = name.rpartition("/")[0]
        draft = f"{folder}/.{uuid.uuid4().hex}.partial"
        self.client.makedirs(folder, exist_ok=True)
        try:
            with self.client.open(draft, "wb") as file:
                file.write(data)
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            yield draft
        except BaseException:
            self.remove(draft)
            raise

    def _rename(self, draft: str, name: str) -> None:
        if self.is_local:
            Path(draft).replace(name)
        else:
            self.client.mv(draft, name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._asking(name, "removed"):
            self.client.rm_file(name)

    @contextmanager
    def _asking(self, name: str, done: str) -> Iterator[None]:
        """Each client has its own kinds of error. They are not chained, since some quote keys."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and done != "written":
                raise FileNotFoundError(f"no such file: {self.url_of(name)}") from None
            kind = AccessDenied if _is_denial(error) and done in ("read", "listed") else StoreError
            raise kind(f"{self.url_of(name)}: cannot be {done}: {_describe(error)}") from None


def _is_denial(error: Exception) -> bool:
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    is_refused = status in (401, 403) or str(error).startswith("Forbidden")
    return is_refused or isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError)


def _describe(error: Exception) -> str:
    return " ".join(without_secrets(str(error)).split())[:300] or type(error).__name__


def _entries(listed: Any, folder: str) -> dict[str, Entry]:
    """Leaves out the folder itself, which clients give when it has a marker or is a file."""
    by_name = {details["name"].rstrip("/"): details for details in listed}
    return {name: _entry(one) for name, one in by_name.items() if name.startswith(f"{folder}/")}


def _entry(details: dict[str, Any]) -> Entry:
    def first(*keys: str) -> Any:
        return next((details[key] for key in keys if details.get(key) is not None), None)

    written = first("LastModified", "last_modified", "mtime", "created") or datetime.now(UTC)
    if not isinstance(written, datetime):
        written = datetime.fromtimestamp(written, UTC)
    version = first("ETag", "etag", "mtime", "last_modified", "created")
    is_folder = details["type"] == "directory" or details["name"].endswith("/")
    return Entry(details.get("size") or 0, written, str(version or ""), is_folder)
