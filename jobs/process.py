"""Settings for a process that only runs one of our jobs: a command, or a Spark worker."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ctxunits.pipelines.quality.imports import sparing_imports

ALLOCATORS = {
    # Each task frees what the next one needs. By default the allocators of Polars, Arrow and NumPy
    # hand it back at once, and the system has to fault it in again. Keeping it for more than two
    # seconds gained no speed, and raised the peak by 200 MB.
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:2000,oversize_threshold:0",
    "MIMALLOC_PURGE_DELAY": "2000",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_ARENA_MAX": -8}


@contextmanager
def starting_up() -> Iterator[None]:
    """Import the job inside this. What the user has set in the environment stands."""
    if "numpy" in sys.modules:
        # The process is someone else's, and its allocators have read their settings.
        yield
        return
    for name, value in {**ALLOCATORS, "OPENBLAS_NUM_THREADS": "1"}.items():
        os.environ.setdefault(name, value)
    # The C library read the environment before Python started.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for name, number in _MALLOPT.items():
            mallopt(number, int(os.environ[name]))
    gc.disable()  # Collecting during the imports frees nothing.
    try:
        yield
        # This part of Numba would import SciPy's linear algebra, only to learn whether it is there.
        with sparing_imports(["scipy.linalg"]):
            import numba.np.arraymath  # noqa: F401
    finally:
        gc.freeze()
        if "torch" in sys.modules:
            atexit.register(gc.unfreeze)  # Triton would report all that stays frozen as leaked.
        gc.enable()
