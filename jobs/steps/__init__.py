"""The steps of a build, in order: read the logs, make the units, judge them, and pack."""
