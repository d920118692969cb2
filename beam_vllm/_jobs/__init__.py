"""A job as a person describes it, by a job file, flags or keywords, and how it is run."""
