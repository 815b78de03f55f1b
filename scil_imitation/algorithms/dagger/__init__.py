"""DAgger with a `SCILBC`, and its checkpoints."""
