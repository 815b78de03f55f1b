"""Measurements of scil_imitation against imitation. Not part of the installed package."""
