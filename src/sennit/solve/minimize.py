"""Second-order tools on the flat vector: SciPy's minimisers, Hessians and Hessian-vector products."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import widened
from sennit.core.constraints import constraint_writes
from sennit.core.flat import destructure
from sennit.core.paths import Where
from sennit.core.traversal import flatten
from sennit.devices.staging import staged
from sennit.solve.verdict import Judge

_WITHOUT_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_WITH_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIAN = {"dogleg", "trust-exact"}
_MOST_RESTARTS = 5


@dataclass(frozen=True)
class Minimum:
    """The result of `minimize`. `scipy` is SciPy's own result, and `message` says why it stopped."""

    model: Any
    loss: float
    success: bool
    message: str
    iterations: int
    scipy: Any


class _Problem:
    """A loss as a function of one real vector. A complex vector is its real parts, then its imaginary parts."""

    _treedef: Any

    def __init__(self, loss: Callable[..., Any], model: Any, args: tuple[Any, ...], where: Where) -> None:
        vector, self._rebuild = destructure(model, where)
        self._is_complex = jnp.iscomplexobj(vector)
        vector = jnp.concatenate([vector.real, vector.imag]) if self._is_complex else vector
        self.start = widened(vector)
        self._loss = loss
        # Arrays go in as arguments, so that they are not compiled in as constants. The rest may be anything.
        self._leaves, self._treedef = jax.tree.flatten(args)
        self.data = [jnp.asarray(leaf) if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in self._leaves]

    def model(self, vector: Any) -> Any:
        return self._rebuild(jax.lax.complex(*jnp.split(vector, 2)) if self._is_complex else vector)

    def value(self, vector: Any, data: list[Any]) -> Any:
        leaves = [leaf if array is None else array for leaf, array in zip(self._leaves, data)]
        return self._loss(self.model(vector), *self._treedef.unflatten(leaves))

    def product(self, vector: Any, direction: Any, data: list[Any]) -> Any:
        # Reverse over reverse also passes through custom_vjp functions, such as ODE solvers.
        return jax.vjp(lambda v: jax.grad(self.value)(v, data), vector)[1](direction)[0]

    def hessian(self, vector: Any, data: list[Any]) -> Any:
        rows = jnp.eye(len(vector), dtype=vector.dtype)
        return jax.vmap(lambda row: self.product(vector, row, data))(rows)


def hessian(loss: Callable[..., Any], model: Any, *args: Any, where: Where = None) -> jax.Array:
    """The Hessian of `loss(model, *args)` with respect to the vector of `destructure(model)`.

    For a complex vector of length n it is 2n × 2n: the real parts, then the imaginary parts.

    >>> sn.hessian(lambda m: jnp.sum(m["w"] ** 2), {"w": jnp.array([1.0, 2.0])}).tolist()
    [[2.0, 0.0], [0.0, 2.0]]
    """
    problem = _Problem(loss, model, args, where)
    return staged(problem.hessian)(problem.start, problem.data)


def hvp(loss: Callable[..., Any], model: Any, vector: Any, *args: Any, where: Where = None) -> jax.Array:
    """`hessian(loss, model, *args) @ vector`, at the cost of a few gradients."""
    problem = _Problem(loss, model, args, where)
    vector = jnp.asarray(vector)
    if vector.shape != problem.start.shape or jnp.iscomplexobj(vector):
        raise ValueError(f"hvp needs a real vector of length {len(problem.start)}, got shape {vector.shape}.")
    return problem.product(problem.start, vector.astype(problem.start.dtype), problem.data)


def minimize(
    loss: Callable[..., Any], model: Any, *args: Any, method: str = "L-BFGS-B", where: Where = None, **scipy: Any
) -> Minimum:
    """Minimise `loss(model, *args)` with `scipy.optimize.minimize` and exact, compiled derivatives.

    Other keywords, such as `tol`, `bounds`, `options` and `callback`, go to SciPy and refer to the flat vector.
    `success` is checked here as well: a run that ends on a slope is restarted, and fails if it keeps doing so. One
    that ends because float32 can resolve no lower loss is a success.

    >>> result = sn.minimize(lambda m: jnp.sum((m["w"] - 3) ** 2), {"w": jnp.zeros(2)})
    >>> result.success, [round(w, 3) for w in result.model["w"].tolist()]
    (True, [3.0, 3.0])
    """
    from scipy import optimize

    problem = _Problem(loss, model, args, where)
    if not problem.start.size:
        raise ValueError("The model has no trainable parameters to minimise over.")

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        function = staged(function)

        def on_host(*vectors: np.ndarray) -> Any:
            with np.errstate(over="ignore"):
                result = function(*(np.asarray(v, problem.start.dtype) for v in vectors), problem.data)
            return jax.tree.map(lambda array: np.asarray(array, np.float64), result)

        return on_host

    name = method.lower()
    start: Any = np.asarray(problem.start, np.float64)
    evaluate = compiled(jax.value_and_grad(problem.value))
    first_value, first_gradient = evaluate(start)
    if not (np.isfinite(first_value) and np.isfinite(first_gradient).all()):
        return Minimum(
            model, float(first_value), False, "The loss or its gradient is not finite at the start.", 0, None
        )

    def objective(vector: np.ndarray) -> Any:
        value, gradient = evaluate(vector)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            # A line search backs away from a high value, but loses its way on NaN.
            value, gradient = first_value + 1 + abs(first_value), np.zeros_like(gradient)
        return float(value) if name in _WITHOUT_GRADIENT else (float(value), gradient)

    derivatives: dict[str, Any] = {} if name in _WITHOUT_GRADIENT else {"jac": True}
    if name in _WITH_PRODUCTS:
        derivatives["hessp"] = compiled(problem.product)
    elif name in _WITH_HESSIAN:
        derivatives["hess"] = compiled(problem.hessian)
    judge = Judge(evaluate, compiled(problem.product), float(jnp.finfo(problem._rebuild.dtype).eps), scipy)
    iterations = 0
    for _ in range(1 + _MOST_RESTARTS):
        result = optimize.minimize(objective, start, method=method, **derivatives, **scipy)
        iterations += int(result.get("nit", 0))
        success, message, start = judge(result)
        if start is None:
            break
    fitted = problem.model(jnp.asarray(result.x, problem.start.dtype))
    _warn_of_broken_constraints(fitted, where)
    return Minimum(fitted, float(evaluate(result.x)[0]), success, message, iterations, result)


def _warn_of_broken_constraints(model: Any, where: Where) -> None:
    flat = flatten(model)
    layout, arrays = flat.layout, flat.arrays
    trained = set(layout.trainable(where))
    for index, array in staged(lambda arrays: constraint_writes(layout, arrays, trained))(arrays).items():
        if index in trained and not np.allclose(array, arrays[index], rtol=1e-2, atol=1e-5):
            message = f"minimize cannot apply after_step, and has moved {layout.paths[index]} off its constraint."
            warnings.warn(f"{message} Freeze it, or use sn.train.", stacklevel=3)
