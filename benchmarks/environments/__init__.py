"""Gymnasium environments for the benchmark tasks."""
