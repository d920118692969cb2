"""Finding, starting and stopping the one server that a machine runs for each recipe."""
