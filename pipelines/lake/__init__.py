"""What a lake holds beside its shards: the units table, the record of each day, and the lock."""
