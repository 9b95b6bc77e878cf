"""Second-order tools on the flat vector: SciPy's minimisers, Hessians and Hessian-vector products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.flat import destructure
from sennit.core.paths import Where
from sennit.core.staging import jit

_WITHOUT_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_WITH_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIAN = {"dogleg", "trust-exact"}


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

    def __init__(self, loss: Callable[..., Any], model: Any, args: tuple[Any, ...], where: Where) -> None:
        vector, self._rebuild = destructure(model, where)
        self._is_complex = jnp.iscomplexobj(vector)
        vector = jnp.concatenate([vector.real, vector.imag]) if self._is_complex else vector
        self.start = vector.astype(jnp.promote_types(vector.dtype, jnp.float32))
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
    return jit(problem.hessian)(problem.start, problem.data)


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
    `success` is checked here as well: a run that ends on a slope is a failure whatever SciPy says, and one that
    ends because float32 can resolve no lower loss is a success.

    >>> result = sn.minimize(lambda m: jnp.sum((m["w"] - 3) ** 2), {"w": jnp.zeros(2)})
    >>> result.success, [round(w, 3) for w in result.model["w"].tolist()]
    (True, [3.0, 3.0])
    """
    from scipy import optimize

    problem = _Problem(loss, model, args, where)
    if not problem.start.size:
        raise ValueError("The model has no trainable parameters to minimise over.")

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        function = jit(function)

        def on_host(*vectors: np.ndarray) -> Any:
            with np.errstate(over="ignore"):
                result = function(*(np.asarray(v, problem.start.dtype) for v in vectors), problem.data)
            return jax.tree.map(lambda array: np.asarray(array, np.float64), result)

        return on_host

    name, start = method.lower(), np.asarray(problem.start, np.float64)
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
    result = optimize.minimize(objective, start, method=method, **derivatives, **scipy)

    value, gradient = evaluate(result.x)
    success, message = bool(result.success), str(result.message)
    if not (np.isfinite(value) and np.isfinite(gradient).all()):
        success, message = False, "The loss or its gradient is not finite where SciPy stopped."
    elif "bounds" not in scipy and "constraints" not in scipy:
        epsilon = float(jnp.finfo(problem._rebuild.dtype).eps)
        success, message = _verdict(evaluate, result, float(first_value), epsilon, scipy.get("tol") or 0.0)
    fitted = problem.model(jnp.asarray(result.x, problem.start.dtype))
    return Minimum(fitted, float(value), success, message, int(result.get("nit", 0)), result)


def _verdict(evaluate: Callable[..., Any], result: Any, first: float, epsilon: float, tol: float) -> tuple[bool, str]:
    """Judge where SciPy stopped by how much a search down the gradient still gains."""
    value, gradient = evaluate(result.x)
    message, slope = str(result.message), np.linalg.norm(gradient)
    reach = 1 + np.linalg.norm(result.x)
    lengths = reach * 4.0 ** -np.arange(16) if slope else []
    trials = [float(evaluate(result.x - length * gradient / slope)[0]) for length in lengths]
    gain = float(value) - min((trial for trial in trials if not np.isnan(trial)), default=float(value))
    progress = first - float(value)
    # At the edge of the loss's domain the gradient points out of it, and every trial is NaN.
    is_cornered = bool(trials) and not np.isfinite(trials).any()
    if result.success:
        if is_cornered or gain > max(1e-3, tol) * (abs(progress) + 1e-3 * abs(value)) + 4 * epsilon * abs(value):
            return False, f"SciPy reported '{message}', but the loss still falls from there."
        return True, message
    is_rounding = any(sign in message.lower() for sign in ("abnormal", "precision loss", "bad approx", "linear search"))
    if is_rounding and not is_cornered and gain <= 4 * epsilon * (abs(value) + min(abs(progress), abs(first))):
        return True, "Converged as far as the model's precision allows."
    return False, message
