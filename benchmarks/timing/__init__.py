"""Timing cases for `benchmarks.speed`. A case generator's docstring is its table's caption."""
