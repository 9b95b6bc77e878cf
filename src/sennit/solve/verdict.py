"""Checking whether SciPy stopped at a minimum. Its tests assume float64 and a loss of about unit scale."""

from collections.abc import Callable
from typing import Any

import numpy as np

# The loss may still fall by this share of what it changes over a quarter of the vector's length.
_TOLERANCE = 1e-4
_NEWTON_ITERATIONS = 20
_ROUNDING_SIGNS = ("abnormal", "precision loss", "bad approx", "linear search")


class Judge:
    """Searches from where SciPy stopped, down the gradient and along a Newton step, for a clearly lower loss."""

    def __init__(
        self, evaluate: Callable[..., Any], product: Callable[..., Any], epsilon: float, options: dict[str, Any]
    ) -> None:
        self._evaluate, self._product, self._epsilon = evaluate, product, epsilon
        self._tolerance = max(_TOLERANCE, options.get("tol") or 0)
        self._is_constrained = bool(options.get("constraints"))
        self._limits = _limits(options.get("bounds"))

    def __call__(self, result: Any) -> tuple[bool, str, np.ndarray | None]:
        """Whether it is a minimum, why, and a better point to start again from, if there is one."""
        value, gradient = self._evaluate(result.x)
        message = str(result.message)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return False, "The loss or its gradient is not finite where SciPy stopped.", None
        if self._is_constrained or not (result.success or any(sign in message.lower() for sign in _ROUNDING_SIGNS)):
            return bool(result.success), message, None
        for direction in (self._newton_step(result.x, gradient), -gradient):
            if not direction.any():
                continue
            unit = direction / np.linalg.norm(direction) * (1 + np.linalg.norm(result.x)) / 4
            moves = [direction, -unit, *(unit * 4.0**-power for power in range(14))]
            points = np.clip(result.x + np.array(moves), *self._limits)
            changes = np.array([float(self._evaluate(point)[0]) for point in points]) - value
            short = changes[6:]
            if np.isnan(short).any() and not (short > 0).any():
                return False, "SciPy stopped at the edge of the region where the loss is defined.", None
            changes = np.nan_to_num(changes, nan=0, posinf=0, neginf=-np.inf)
            if -changes.min() > min(self._tolerance * np.abs(changes[1:3]).max(), 1e300) + 8 * self._epsilon * abs(
                value
            ):
                better = points[changes.argmin()] if np.isfinite(changes.min()) else None
                return False, f"SciPy stopped with '{message}', but the loss still falls from there.", better
        return True, message if result.success else "Converged as far as the model's precision allows.", None

    def _newton_step(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Conjugate gradients, which see the gentle slopes that a steep valley hides from the gradient."""
        step, residual, direction = np.zeros_like(x), -gradient, -gradient
        for _ in range(min(_NEWTON_ITERATIONS, 2 * len(x))):
            length = np.linalg.norm(direction)
            try:
                bent = length * self._product(x, direction / length) if length else direction
            except (ValueError, TypeError, NotImplementedError):  # Some solvers can be differentiated only once.
                break
            if not 0 < direction @ bent < np.inf:
                break
            rate = residual @ residual / (direction @ bent)
            step, previous, residual = step + rate * direction, residual, residual - rate * bent
            direction = residual + residual @ residual / (previous @ previous) * direction
        return step


def _limits(bounds: Any) -> tuple[Any, Any]:
    if bounds is None:
        return -np.inf, np.inf
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    lower, upper = np.array(bounds, float).T  # None becomes NaN.
    return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)
