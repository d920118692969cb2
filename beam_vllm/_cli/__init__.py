"""The command line: flags become a pipeline."""
