"""Ways to spare a process the imports that a library makes and we do not need."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader


@dataclass(frozen=True)
class _Finder:
    absent: Collection[str]
    lazy: Collection[str]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name in self.absent:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        spec = PathFinder.find_spec(name, path) if name in self.lazy else None
        if spec and spec.loader:
            spec.loader = LazyLoader(spec.loader)
        return spec


@contextmanager
def sparing_imports(absent: Collection[str], lazy: Collection[str] = ()) -> Iterator[None]:
    """Makes the `absent` modules seem not to be installed, and the `lazy` ones load on use.

    Afterwards all of them import as usual.
    """
    finder = _Finder(absent, lazy)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
