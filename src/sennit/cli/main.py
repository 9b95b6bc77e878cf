"""The `sennit` command, and the one place where errors become a line and an exit status."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax
import typer

from sennit.cli.codes import decode, encode
from sennit.cli.export import export
from sennit.cli.features import features
from sennit.cli.fill import fill
from sennit.cli.flags import CommandWithSubjects
from sennit.cli.inspect import inspect
from sennit.cli.interpreting import capture, evaluate, steer
from sennit.cli.messages import log_shown, printable, say
from sennit.cli.restoring import denoise, inpaint
from sennit.cli.train import train
from sennit.data.errors import DataError
from sennit.training.trainer import NonFiniteError

_INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Learn sparse codes from images, arrays, tables and a model's activations.",
)
for command in (train, encode, decode, fill, capture, evaluate, features, steer, export, inspect, denoise, inpaint):
    app.command(cls=CommandWithSubjects)(command)


def main() -> NoReturn:
    """Run the command that this process was given, and exit."""
    warnings.formatwarning = _warning_line  # type: ignore[assignment]
    status = run(sys.argv[1:])
    if status and jax.distributed.is_initialized():
        os._exit(status)  # An orderly exit would wait for the other processes, which may be gone.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    try:
        with log_shown():
            return app(list(arguments) or ["--help"], prog_name="sennit", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except NonFiniteError as error:
        return _fail(
            f"The loss or the update is not finite at step {error.step}. Lower --rate and --overwrite the run."
        )
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except SystemExit as signalled:
        return signalled.code if isinstance(signalled.code, int) else 1
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except DataError as error:
        return _fail(str(error))
    except (ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        return _fail(_explained(error))


def _explained(error: Exception) -> str:
    """The error in one line, with what to do about it if it comes from a device or the network."""
    cause = " ".join(str(error).splitlines())
    if "NCCL" in cause:
        return f"NCCL, which connects the GPUs, failed. NCCL_DEBUG=WARN makes it say more. {cause}"
    if isinstance(error, MemoryError) or cause.startswith("RESOURCE_EXHAUSTED"):
        return f"Out of memory. Lower --atoms or --batch-size. {cause}".strip()
    if jax.distributed.is_initialized() and ("gloo" in cause.lower() or "UNAVAILABLE" in cause):
        return f"Lost the connection to another process. Repeat the command on each, with --resume. {cause}"
    return cause


def _fail(message: str, status: int = 1) -> int:
    say(f"sennit: error: {message}")
    return status


def _warning_line(message: Warning | str, *_: object) -> str:
    return f"sennit: warning: {printable(str(message))}\n"
