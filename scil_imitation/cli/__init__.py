"""The `scil` command. Its modules import the library only while a command runs."""

import click

from scil_imitation.cli.errors import SingleLineErrorGroup
from scil_imitation.cli.evaluate import run_evaluate
from scil_imitation.cli.export import run_export
from scil_imitation.cli.inspect import run_inspect
from scil_imitation.cli.train import run_train


@click.group(
    "scil",
    cls=SingleLineErrorGroup,
    commands=[run_inspect, run_train, run_evaluate, run_export],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="scil_imitation")
def main() -> None:
    """Train an agent on game captures, and deploy it."""
