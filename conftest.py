"""With no GPU, Triton's kernels run in its interpreter. That is settled when Triton is imported."""

import os
import shutil

if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
