"""Reporting of invalid input as one line on stderr, with a non-zero exit status."""

import click


class SingleLineErrorGroup(click.Group):
    """Reports the errors of its commands without a traceback or a usage text."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits quietly if the reader of stdout has closed it.
        except click.UsageError as error:
            raise _make_exception(error.format_message(), error.exit_code) from error
        except (ValueError, OSError, ImportError) as error:
            raise _make_exception(str(error), exit_code=1) from error


def _make_exception(message: str, exit_code: int) -> click.ClickException:
    exception = click.ClickException(" ".join(message.split()))
    vars(exception)["exit_code"] = exit_code
    return exception
