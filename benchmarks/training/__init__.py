"""Training procedures of the benchmark methods, and their learning curves."""
