"""Turns a JSON Schema into what an engine enforces: a grammar, or a schema that it gets right."""
