"""The parts of `SCILBC`'s training: configuration, state, one update, and the loop around it."""
