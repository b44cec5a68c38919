"""Airflow DAGs over the jobs."""
