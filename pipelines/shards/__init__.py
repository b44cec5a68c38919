"""The shard format: its one writer and reader, day pointers and the gather."""
