"""Seeing to it that SciPy honours bounds and constraints. Most of its methods only warn, and go on without them."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_WITH_CONSTRAINTS = ("SLSQP", "trust-constr", "COBYLA", "COBYQA")
_WITH_BOUNDS = ("L-BFGS-B", "TNC", "Powell", "Nelder-Mead", *_WITH_CONSTRAINTS)


def choose_method(method: str | None, options: dict[str, Any]) -> str:
    has_constraints = bool(options.get("constraints"))
    if method is None:
        return "SLSQP" if has_constraints else "L-BFGS-B"
    if not isinstance(method, str):
        raise TypeError(f"method must name one of SciPy's methods, such as 'L-BFGS-B', not {method!r}.")
    has_bounds = options.get("bounds") is not None
    needs = [("constraints", has_constraints, _WITH_CONSTRAINTS), ("bounds", has_bounds, _WITH_BOUNDS)]
    for name, is_given, able in needs:
        if is_given and method.lower() not in map(str.lower, able):
            raise ValueError(f"The method {method} would ignore {name}. Choose one of {', '.join(able)}.")
    return method


def with_jacobians(constraints: Any, start: np.ndarray) -> list[Any]:
    """Give each constraint that computes in JAX its exact Jacobian. SciPy's differences are too small for float32."""
    listed = constraints if isinstance(constraints, Iterable) and not isinstance(constraints, dict) else [constraints]
    result = []
    for constraint in map(copy.copy, listed):
        fields = constraint if isinstance(constraint, dict) else vars(constraint)
        function, arguments = fields.get("fun"), fields.get("args", ())
        if function and not callable(fields.get("jac")) and isinstance(function(start, *arguments), jax.Array):
            fields["fun"] = _in_float64(function)
            fields["jac"] = _in_float64(jax.jacobian(function))
        result.append(constraint)
    return result


def _in_float64(function: Callable[..., jax.Array]) -> Callable[..., np.ndarray]:
    def call(vector: np.ndarray, *arguments: Any) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            return np.asarray(function(jnp.array(vector), *arguments), np.float64)

    return call
