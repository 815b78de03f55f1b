"""Run the `scil` command as `python -m scil_imitation.cli`."""

from scil_imitation.cli import main

main(prog_name="scil")
