"""Argument checks, numerical precision, and helpers for torch's global and module state."""
