"""The benchmarks. docs/performance.md gives their methods."""
