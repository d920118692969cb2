"""The benchmarks. docs/inside/performance.md gives their methods."""
