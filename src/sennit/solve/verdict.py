"""Checking whether SciPy stopped at a minimum. Its own tests assume float64 and a loss of about unit scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# The loss may still fall by this share of what it changes over a quarter of the vector's length.
_TOLERANCE = 1e-4
_NEWTON_ITERATIONS = 20
# Each trial step is a quarter of the last. From the fifth on they count as short.
_TRIAL_STEPS, _LONG_STEPS = 14, 4
_ROUNDING_SIGNS = ("abnormal", "precision loss", "bad approx", "linear search")


class Verdict(NamedTuple):
    success: bool
    message: str
    better_start: np.ndarray | None = None


class MinimumCheck:
    """Searches from where SciPy stopped, along a Newton step and down the gradient, for a clearly lower loss.

    Args:
        evaluate: Gives the loss and its gradient at a point.
        product: Gives the Hessian at a point times a direction.
        epsilon: The relative rounding error of the loss.
        options: SciPy's keywords.
        first_value: The loss where the search began.
    """

    def __init__(
        self,
        evaluate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
        product: Callable[[np.ndarray, np.ndarray], np.ndarray],
        epsilon: float,
        options: dict[str, Any],
        first_value: float,
    ) -> None:
        self._first_value = first_value
        self._evaluate = evaluate
        self._product = product
        self._epsilon = epsilon
        self._tolerance = max(_TOLERANCE, options.get("tol") or 0)
        self._is_constrained = bool(options.get("constraints"))
        self._limits = _limits(options.get("bounds"))

    def __call__(self, result: Any) -> Verdict:
        value, gradient = self._evaluate(result.x)
        message = str(result.message)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return Verdict(False, "The loss or its gradient is not finite where SciPy stopped.")
        may_be_a_minimum = result.success or any(sign in message.lower() for sign in _ROUNDING_SIGNS)
        if self._is_constrained or not may_be_a_minimum:
            return Verdict(bool(result.success), message)
        better_start = None
        for direction in (self._newton_step(result.x, gradient), -gradient):
            if direction.any() and (finding := self._search(result.x, float(value), direction, message)):
                if not finding.success:
                    return finding
                if better_start is None:
                    better_start = finding.better_start
        if not result.success:
            message = "Converged as far as the model's precision allows."
        return Verdict(True, message, better_start)

    def _search(self, x: np.ndarray, value: float, direction: np.ndarray, message: str) -> Verdict | None:
        """The reason why `x` is no minimum, or a point that is worth going on from, if this direction shows one."""
        longest = direction / np.linalg.norm(direction) * (1 + np.linalg.norm(x)) / 4
        moves = [direction, -longest, *(longest * 4.0**-power for power in range(_TRIAL_STEPS))]
        points = np.clip(x + np.array(moves), *self._limits)
        changes = np.array([float(self._evaluate(point)[0]) for point in points]) - value
        after_short_steps = changes[2 + _LONG_STEPS :]
        if np.isnan(after_short_steps).any() and not (after_short_steps > 0).any():
            return Verdict(False, "SciPy stopped at the edge of the region where the loss is defined.")
        changes = np.nan_to_num(changes, nan=0, posinf=0, neginf=-np.inf)
        scale = np.abs(changes[1:3]).max()
        fall = -changes.min() - 8 * self._epsilon * abs(value)
        better = points[changes.argmin()] if np.isfinite(fall) else None
        if fall > min(self._tolerance * scale, 1e300):
            return Verdict(False, f"SciPy stopped with '{message}', but the loss still falls from there.", better)
        # Where the parameters are tiny, so is the whole descent beside `scale`.
        if fall > self._tolerance * abs(self._first_value - value):
            return Verdict(True, message, better)
        return None

    def _newton_step(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Conjugate gradients, which see the gentle slopes that a steep valley hides from the gradient."""
        step = np.zeros_like(x)
        residual = direction = -gradient
        for _ in range(min(_NEWTON_ITERATIONS, 2 * len(x))):
            length = np.linalg.norm(direction)
            if not length:
                break
            try:
                bent = length * self._product(x, direction / length)
            except (ValueError, TypeError, NotImplementedError):  # Some solvers can be differentiated only once.
                break
            curvature = direction @ bent
            if not 0 < curvature < np.inf:
                break
            previous = residual @ residual
            step = step + previous / curvature * direction
            residual = residual - previous / curvature * bent
            direction = residual + residual @ residual / previous * direction
        return step


def _limits(bounds: Any) -> tuple[np.ndarray | float, np.ndarray | float]:
    if bounds is None:
        return -np.inf, np.inf
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    lower, upper = np.array(bounds, float).T  # None becomes NaN.
    return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)
