"""Decides what a job must do: it observes the logs and the lake, and plans by pure functions."""
