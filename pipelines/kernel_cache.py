"""Gives Numba a folder for its compiled kernels where it would find none.

Numba keeps them in `NUMBA_CACHE_DIR`, beside the source, or in the user's cache folder. If it can
write to none of these, as in many containers and on executors, defining a kernel raises.
"""

import atexit
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path


def ensure_kernel_cache() -> None:
    """Points `NUMBA_CACHE_DIR` at a temporary folder, unless Numba can write to one of its own."""
    home = (
        "~/Library/Caches" if sys.platform == "darwin" else os.getenv("XDG_CACHE_HOME", "~/.cache")
    )
    usual = (
        os.getenv("NUMBA_CACHE_DIR"),
        Path(__file__).with_name("__pycache__"),
        Path(os.path.expanduser(home), "numba"),  # noqa: PTH111, as a user may have no home.
    )
    if os.name != "posix" or any(_is_writable(Path(folder)) for folder in usual if folder):
        return
    os.environ["NUMBA_CACHE_DIR"] = _private_folder()
    if numba := sys.modules.get("numba"):
        numba.config.reload_config()


def _is_writable(folder: Path) -> bool:
    """Whether the folder can be written to, or else be made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)  # noqa: PTH112


def _private_folder() -> str:
    """Returns a folder that the user's processes share. A kernel is code, so no one else may."""
    folder = Path(tempfile.gettempdir(), f"ctxunits-kernels-{os.getuid()}")
    if not os.path.lexists(folder):
        folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022:
        return str(folder)
    own = tempfile.mkdtemp(prefix=f"{folder.name}-")
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    return own
