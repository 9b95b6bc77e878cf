"""Whether JAX programs may call native code: the user's switch, and the checks of what that code assumes."""

import functools
import logging
import os
import threading
from collections.abc import Callable

import jax

_log = logging.getLogger("sennit")
_verdicts: dict[Callable[[], None], bool] = {}


def is_switched_off() -> bool:
    """Whether the user has asked for plain JAX."""
    return os.environ.get("SENNIT_PLAIN_JAX", "") not in ("", "0")


def assumption(subject: str) -> Callable[[Callable[[], None]], Callable[[], bool]]:
    """Turn a check that raises into a question that is answered once. The first that fails in a process warns.

    Args:
        subject: What the check is of, for the warning.
    """

    def decorate(check: Callable[[], None]) -> Callable[[], bool]:
        @functools.wraps(check)
        def holds() -> bool:
            if check not in _verdicts:
                # A new thread is outside the caller's trace, mesh and other contexts of JAX.
                thread = threading.Thread(target=_judge, args=(check, subject))
                thread.start()
                thread.join()
            return _verdicts[check]

        return holds

    return decorate


def require(condition: object, problem: str) -> None:
    """Fail a check."""
    if not condition:
        raise RuntimeError(problem)


def _judge(check: Callable[[], None], subject: str) -> None:
    try:
        with jax.disable_jit(False), jax.transfer_guard("allow"):
            check()
    except Exception as error:
        _log.log(
            logging.WARNING if all(_verdicts.values()) else logging.DEBUG,
            f"Sennit falls back to plain JAX, which is slower on the CPU, because {subject} is not as it expects "
            f"(JAX {jax.__version__}; {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}).",
        )
        _verdicts[check] = False
    else:
        _verdicts[check] = True
