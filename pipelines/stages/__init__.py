"""Pure functions from canonical rows to context units and timelines, one bucket at a time."""
