"""Finds a misspelt column before a build starts, where reading would only see nulls."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

from ctxunits.pipelines.sources.entries import Entries
from ctxunits.pipelines.sources.expressions import Path
from ctxunits.pipelines.sources.formats import parse_file
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.listing import find_files
from ctxunits.pipelines.sources.table_parts import NeedsSpark
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError, InputError

_GLANCE = 2**19


def verify_columns(config: Config) -> None:
    """Raises unless each mapped field is in some file, and each feature in some source.

    A JSON field may be absent from any row, and a feature's column from any file, so the search
    goes on until each is seen. With a sound config, that usually takes one batch of each source.
    """
    unseen = {
        f"columns.{column}": f"features.{scope}.{name}"
        for scope in ("item", "context", "user")
        for name, feature in config.features.of(scope).items()
        for column in (name, feature.weights)
        if column is not None
    }
    searches = []
    for name in config.sources:
        layout = Layout.of(config, name)
        search = _lacking(config, name, layout)
        lacking = None
        for lacking in search:
            if all(key in layout.entries and layout.entries[key].implied for key in lacking):
                break
        if lacking is None:
            lacking = set()  # Nothing can be said of files that have yet to arrive.
        unseen = {k: v for k, v in unseen.items() if k not in layout.entries or k in lacking}
        searches.append((layout, search))
    for layout, search in searches:
        while unseen.keys() & layout.entries and (lacking := next(search, None)) is not None:
            unseen = {k: v for k, v in unseen.items() if k not in layout.entries or k in lacking}
        search.close()
    for key, feature in unseen.items():
        raise ConfigError(
            f"{config.file}: {feature}: no source that may carry it has a column "
            f"{key.removeprefix('columns.')}; map it under a source's columns"
        )


def _lacking(config: Config, name: str, layout: Layout) -> Generator[set[str], None, None]:
    """Yields the keys that no batch has had so far, and at the end raises for a mapped one."""
    lacking: dict[str, Path] | None = None
    first = None
    for entries in _glances(config, name, layout):
        absent = entries.absent(thorough=True)
        if entries.fields.height:
            first = first or entries
            lacking = absent if lacking is None else {k: lacking[k] for k in lacking if k in absent}
            yield set(lacking)
    for key, path in (lacking or {}).items():
        if first and not (key in layout.entries and layout.entries[key].implied):
            raise first.no_column(key, path)


def _glances(config: Config, name: str, layout: Layout) -> Iterator[Entries]:
    """Yields batches from the newest file back. Of a file with fixed columns, only the first.

    One broken file must stop only its own day, so it is an error here only if all are broken.
    """
    files = [] if layout.source.is_in_catalog else find_files(config, name)
    nested = any(len(path) > 1 for path in layout.paths)
    errors = []
    for file in reversed(files):
        batch = None
        try:
            with closing(parse_file(file, layout, _GLANCE)) as batches:
                for batch in batches:
                    entries = Entries(layout, batch, file.path)
                    entries.require_columns(entries.absent())
                    yield entries
                    if batch.frame.height and not (batch.sparse or nested):
                        break
        except NeedsSpark:
            # Its schema is all that can be seen here. The embedded engine refuses it when it reads.
            if batch and not nested:
                yield Entries(layout, replace(batch, frame=batch.frame.clear(1)), file.path)
        except InputError as error:
            errors.append(error)
    if errors and len(errors) == len(files):
        raise errors[0]
