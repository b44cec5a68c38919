"""From logs to shards: sources, stages, quality checks and tables."""

from ctxunits.pipelines.kernel_cache import ensure_kernel_cache

ensure_kernel_cache()
