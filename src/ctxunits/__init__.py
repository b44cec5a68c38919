"""Exposure logs to context units, packed shards and trained ranking models."""
