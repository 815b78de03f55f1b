"""Metrics of a trained policy: returns, offline metrics and embedding quality."""
