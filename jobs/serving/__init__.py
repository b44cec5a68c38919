"""Export, and the scoring of raw requests and of shards. `pipelines.online` encodes requests."""
