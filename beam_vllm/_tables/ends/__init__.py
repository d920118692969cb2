"""The two ends of a job: the source of its rows, and the sink of its records."""
