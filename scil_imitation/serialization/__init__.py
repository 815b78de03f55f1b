"""The file container, and the encoding of settings and state without pickles."""
