"""The `sennit` command, and the one place where errors become a line and an exit status."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax
import typer

from sennit.cli.encode import encode
from sennit.cli.inspect import inspect
from sennit.cli.messages import say
from sennit.cli.train import train
from sennit.training.trainer import NonFiniteError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Learn sparse codes from images and arrays.",
)
for command in (train, encode, inspect):
    app.command()(command)


def run(arguments: Sequence[str]) -> int:
    try:
        return app(list(arguments) or ["--help"], prog_name="sennit", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except NonFiniteError as error:
        return _fail(
            f"The loss or the update is not finite at step {error.step}. Lower --rate and --overwrite the run."
        )
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except SystemExit as signalled:
        return signalled.code if isinstance(signalled.code, int) else 1
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        cause = str(error) or "Out of memory."
        if jax.distributed.is_initialized() and any(sign in cause.lower() for sign in ("gloo", "nccl", "unavailable")):
            return _fail("Lost the connection to another process. Repeat the command on each, with --resume.")
        return _fail(cause)


def _fail(message: str, status: int = 1) -> int:
    say(f"sennit: error: {message}")
    return status


def main() -> NoReturn:
    warnings.formatwarning = lambda message, *_: f"sennit: warning: {message}\n"  # type: ignore[assignment,misc]
    status = run(sys.argv[1:])
    if status and jax.distributed.is_initialized():
        os._exit(status)  # An orderly exit would wait for the other processes, which may be gone.
    sys.exit(status)
