"""Measurements of snugfit beside its peers. See docs/benchmarks.md."""
