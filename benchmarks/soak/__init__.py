"""Runs the command through random faults, and checks its output. See docs/inside/performance.md."""
