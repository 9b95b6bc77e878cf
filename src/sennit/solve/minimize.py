"""SciPy's minimisers on a model's flat vector."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.paths import Where
from sennit.core.stateful import constrained_modules, constraint_writes
from sennit.core.tracing import is_differentiated
from sennit.core.traversal import flatten
from sennit.core.types import Model, PyTree
from sennit.devices.staging import staged
from sennit.solve.objective import Data, Objective
from sennit.solve.verdict import MinimumCheck

_WITHOUT_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_WITH_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIAN = {"dogleg", "trust-exact"}
_WITH_CONSTRAINTS = ("SLSQP", "trust-constr", "COBYLA", "COBYQA")
_WITH_BOUNDS = ("L-BFGS-B", "TNC", "Powell", "Nelder-Mead", *_WITH_CONSTRAINTS)
_MOST_RESTARTS = 5
_SMALL_CHANGE = 1e-2


@dataclass(frozen=True)
class Minimum(Generic[Model]):
    """The result of `minimize`.

    Attributes:
        model: The model where the search ended.
        loss: Its loss.
        success: Whether that is a minimum.
        message: Why the search ended.
        iterations: SciPy's iterations, over all restarts.
        scipy: SciPy's own last result. Under constraints, SciPy is shown a very small loss scaled up.
    """

    model: Model
    loss: float
    success: bool
    message: str
    iterations: int
    scipy: Any


def minimize(
    loss: Callable[..., Any], model: Model, *args: Any, method: str | None = None, where: Where = None, **scipy: Any
) -> Minimum[Model]:
    """Minimise a loss with `scipy.optimize.minimize` and exact, compiled derivatives, on the model's devices.

    Unless there are constraints, SciPy's verdict is checked by searches down the gradient and along a Newton step. A
    run that ends on a slope is restarted up to five times, and then fails. One that ends because float32 can resolve no
    lower loss is a success.

    Args:
        loss: `loss(model, *args)`, which returns one real number.
        model: Any model, to start from.
        *args: Passed to the loss.
        method: One of SciPy's. By default `"L-BFGS-B"`, or `"SLSQP"` if there are constraints. It is given the Hessian
            or its products if it uses them. One that would ignore the bounds or the constraints is an error.
        where: Vary only these paths.
        **scipy: Such as `tol`, `bounds`, `constraints`, `options` and `callback`. They refer to the flat vector. A
            constraint that computes in JAX gets its exact Jacobian.

    Returns:
        The model that was found, and the verdict on it.

    Raises:
        ValueError: The result breaks a constraint of `Module.after_step`, which SciPy cannot apply.

    Example:
        >>> result = sn.minimize(lambda m: jnp.sum((m["w"] - 3) ** 2), {"w": jnp.zeros(2)})
        >>> result.success, [round(w, 3) for w in result.model["w"].tolist()]
        (True, [3.0, 3.0])
    """
    from scipy import optimize

    if taken := sorted(scipy.keys() & {"args", "jac", "x0"}):
        raise TypeError(
            f"minimize sets SciPy's {taken[0]}= itself. It starts from the model, finds the derivatives, and passes "
            "the loss what follows the model: minimize(loss, model, *args)."
        )
    objective = Objective(loss, model, args, where)
    if not objective.start.size:
        raise ValueError("The model has no trainable parameters to minimise over.")
    method = _choose_method(method, scipy)
    name = method.lower()
    start: np.ndarray | None = np.asarray(objective.start, np.float64)
    if scipy.get("constraints"):
        scipy["constraints"] = _with_jacobians(scipy["constraints"], np.asarray(start))

    evaluate = _for_scipy(_value_and_gradient(objective, needs_gradient=name not in _WITHOUT_GRADIENT), objective)
    first_value, first_gradient = evaluate(start)
    if not (np.isfinite(first_value) and np.isfinite(first_gradient).all()):
        message = "The loss or its gradient is not finite at the start."
        return Minimum(model, float(first_value), success=False, message=message, iterations=0, scipy=None)

    # With constraints SciPy's verdict stands, and its tolerances suit only a loss of about unit size.
    unit = _unit_of_loss(evaluate, start, first_value) if scipy.get("constraints") else 1.0

    def guarded(vector: np.ndarray) -> float | tuple[float, np.ndarray]:
        value, gradient = evaluate(vector)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            # A line search backs away from a high value, but loses its way on NaN.
            value, gradient = first_value + 1 + abs(first_value), np.zeros_like(gradient)
        if name in _WITHOUT_GRADIENT:
            return float(value) / unit
        return float(value) / unit, gradient / unit

    product = _for_scipy(objective.product, objective)
    derivatives: dict[str, Any] = {} if name in _WITHOUT_GRADIENT else {"jac": True}
    if name in _WITH_PRODUCTS:
        derivatives["hessp"] = lambda vector, direction: product(vector, direction) / unit
    elif name in _WITH_HESSIAN:
        derivatives["hess"] = _for_scipy(objective.hessian, objective)
    check = MinimumCheck(evaluate, product, objective.epsilon, scipy, float(first_value))
    iterations = 0
    for _ in range(1 + _MOST_RESTARTS):
        result = optimize.minimize(guarded, start, method=method, **derivatives, **scipy)
        iterations += int(result.get("nit", 0))
        verdict = check(result)
        start = verdict.better_start
        if start is None:
            break
    fitted = objective.model(objective.like_start(result.x))
    _refuse_broken_constraints(fitted, where)
    value, _ = evaluate(result.x)
    return Minimum(fitted, float(value), verdict.success, verdict.message, iterations, result)


def _choose_method(method: str | None, options: dict[str, Any]) -> str:
    """Most of SciPy's methods only warn of bounds or constraints, and go on without them."""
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


def _with_jacobians(constraints: Any, start: np.ndarray) -> list[Any]:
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


def _unit_of_loss(evaluate: Callable[..., Any], start: Any, first_value: float) -> float:
    """1, unless the loss changes very little around the start: then that change."""
    direction = np.random.default_rng(0).normal(size=len(start))
    move = direction / np.linalg.norm(direction) * (1 + np.linalg.norm(start))
    change = np.abs([evaluate(point)[0] - first_value for point in (start + move, start - move)]).max()
    return float(change) if 0 < change < _SMALL_CHANGE else 1.0


def _value_and_gradient(objective: Objective, *, needs_gradient: bool) -> Callable[..., tuple[jax.Array, jax.Array]]:
    def value(vector: jax.Array, data: Data) -> jax.Array:
        result = objective.value(vector, data)
        if needs_gradient and not is_differentiated(result):
            raise ValueError(
                "The loss has no gradient with respect to its first argument. Use that argument, not a model from "
                "outside; or, for a loss that is made of steps, choose a method such as 'Nelder-Mead'."
            )
        return result

    return jax.value_and_grad(value)


def _for_scipy(function: Callable[..., PyTree], objective: Objective) -> Callable[..., Any]:
    """`function(*vectors, data)`, compiled, as a function from float64 vectors to float64 results."""
    compiled = staged(function)

    def call(*vectors: np.ndarray) -> PyTree:
        with jax.default_matmul_precision("highest"):
            result = compiled(*map(objective.like_start, vectors), objective.data)
        return jax.tree.map(lambda array: np.asarray(array, np.float64), result)

    return call


def _refuse_broken_constraints(model: PyTree, where: Where) -> None:
    flat = flatten(model)
    layout, arrays = flat.layout, flat.arrays
    if not constrained_modules(layout):
        return
    trained = set(layout.trainable(where))
    for index, array in staged(lambda arrays: constraint_writes(layout, arrays, trained))(arrays).items():
        if index in trained and not np.allclose(array, arrays[index], rtol=1e-2, atol=1e-5):
            raise ValueError(
                f"minimize cannot apply after_step, and has moved {layout.paths[index]} off its constraint. "
                "Freeze it, leave it out with `where=`, or use sn.train."
            )
