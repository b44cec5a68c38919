"""The steps of a build, in order: plan, make the units, judge them, pack, publish."""
