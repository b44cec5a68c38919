"""From logs to shards: sources, stages, quality checks and tables."""
