"""What users run: engines, the jobs that compose stages, and the command line."""
