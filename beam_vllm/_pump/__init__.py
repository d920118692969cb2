"""A bounded window of requests in flight, and recovery from the faults of an engine."""
