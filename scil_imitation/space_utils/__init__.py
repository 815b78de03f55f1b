"""Conversion and validation of values against gymnasium spaces."""
