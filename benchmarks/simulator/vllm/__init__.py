"""Stands in for vLLM when this folder leads PYTHONPATH."""
