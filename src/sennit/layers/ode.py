"""A layer that solves an ordinary differential equation, on Diffrax."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.arrays import concrete
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable, as_array
from sennit.core.stateful import call_pure
from sennit.core.traversal import flatten
from sennit.devices.placement import on_device_of
from sennit.layers.chain import Layer, require_layers
from sennit.layers.weights import checked_weight

_EXPLICIT = ("euler", "heun", "bosh3", "tsit5", "dopri5", "dopri8")
_IMPLICIT = ("kvaerno3", "kvaerno5")
# Two roundings to float32: `0.7`, `7 * 0.1` and an entry of `jnp.linspace` are all meant as one time.
_SAME_TIME = 2.0**-22


class ODE(Module):
    """Solve `dy/dt = rhs(y)` from `t0`, and return `y` at `save_times` as `(batch, len(save_times), n)`.

    `rhs` sees the state of one trajectory, without a batch axis; with `time_dependent=True` it is called as
    `rhs(t, y)`. Each batch item has its own step sizes. The solver works in at least float32.

    At each of `input_times`, the components `input_indices` of the state are overwritten by inputs of shape
    `(batch, len(input_times), len(input_indices))`. A save at that same time, `t0` included, shows the state
    after the overwrite. Call the layer as `ode(y0)`, `ode(y0, inputs)` or `ode((y0, inputs))`; if it holds
    an `initial` state, a `Param` or `State` for the whole batch, call it as `ode(inputs)`.

    `solver` is one of euler, heun, bosh3, tsit5, dopri5 and dopri8, or for stiff systems kvaerno3 and kvaerno5.
    Steps adapt to `rtol` and `atol` unless `step` fixes their size. Needing more than `max_steps` between two
    overwrites, or leaving the finite numbers, raises, under `jit` too. The layer supports `jax.grad`;
    with `forward_mode=True` it supports `jax.jvp` and `jax.jacfwd` instead.

    >>> decay = sn.ODE(jnp.negative, [0.0, 1.0, 2.0], input_times=[2.0], input_indices=[0])
    >>> [round(y, 3) for y in decay(jnp.ones((1, 1)), jnp.full((1, 1, 1), 5.0)).ravel().tolist()]
    [1.0, 0.368, 5.0]
    """

    def __init__(
        self,
        rhs: Layer,
        save_times: Sequence[float],
        *,
        t0: float = 0.0,
        input_times: Sequence[float] = (),
        input_indices: Sequence[int] = (),
        initial: Variable | None = None,
        time_dependent: bool = False,
        solver: str = "tsit5",
        rtol: float = 1e-4,
        atol: float = 1e-6,
        step: float | None = None,
        max_steps: int = 4096,
        forward_mode: bool = False,
    ) -> None:
        _diffrax()
        require_layers("ODE", {"rhs": rhs})
        require_sizes("ODE", max_steps=max_steps)
        self.rhs = rhs
        self.initial = None if initial is None else checked_weight("ODE", initial, (1, 2, 3, 4), "initial state")
        self.t0 = float(t0)
        self.input_times = _checked_times("input_times", input_times, self.t0)
        saves = _checked_times("save_times", save_times, self.t0)
        self.save_times = tuple(_snapped(time, self.input_times, self.t0) for time in saves)
        self.input_indices = tuple(map(operator.index, input_indices))
        self.time_dependent = bool(time_dependent)
        self.solver = solver
        self.rtol, self.atol = float(rtol), float(atol)
        self.step = None if step is None else float(step)
        self.max_steps = int(max_steps)
        self.forward_mode = bool(forward_mode)
        self._check_settings()

    def _check_settings(self) -> None:
        if not self.save_times or self.save_times[-1] == self.t0:
            raise ValueError(f"ODE needs a save time later than t0={self.t0}, got save_times={self.save_times}.")
        if self.input_times and self.input_times[-1] > self.save_times[-1]:
            raise ValueError(
                f"ODE: the input at time {self.input_times[-1]} comes after the last save time, "
                f"{self.save_times[-1]}, so it would have no effect."
            )
        if bool(self.input_times) != bool(self.input_indices):
            raise ValueError("ODE takes input_times and input_indices together: when to overwrite, and what.")
        if min(self.input_indices, default=0) < 0 or len(set(self.input_indices)) != len(self.input_indices):
            raise ValueError(f"ODE: input_indices must be distinct and not negative, got {self.input_indices}.")
        if self.initial is not None and not self.input_times:
            raise ValueError("ODE: with initial= the layer is called on its inputs alone, so it needs input_times.")
        if self.solver not in _EXPLICIT + _IMPLICIT:
            raise ValueError(f"ODE: solver must be one of {', '.join(_EXPLICIT + _IMPLICIT)}, got {self.solver!r}.")
        if self.solver == "euler" and self.step is None:
            raise ValueError("ODE: euler has no error estimate, so it needs a fixed step=.")
        if self.step is not None and not self.step > 0:
            raise ValueError(f"ODE: step must be positive, got {self.step}.")
        if not (self.rtol >= 0 and self.atol > 0):
            raise ValueError(f"ODE needs rtol ≥ 0 and atol > 0, got rtol={self.rtol} and atol={self.atol}.")

    def __call__(self, x: Any, inputs: Any = None) -> jax.Array:
        y0, inputs = self._arguments(x, inputs)
        states, solved = _solve(self, y0, inputs)
        remedy = "use float64 or a larger atol" if self.solver in _IMPLICIT else "use solver='kvaerno5'"
        problem = (
            f"the solver took more than max_steps={self.max_steps} steps or met values that are not finite. The "
            f"solution may blow up. If not, raise max_steps or rtol, or for a stiff system {remedy}."
        )
        if (known := concrete(solved)) is not None:
            if (failed := np.flatnonzero(~np.asarray(known))).size:
                raise RuntimeError(f"ODE failed for batch item {failed[0]}: {problem}")
            return states
        import equinox  # Diffrax depends on it.

        # As a factor, the check stays in a compiled gradient that has no other use for the solution.
        return states * equinox.error_if(jnp.ones((), states.dtype), ~solved.all(), f"ODE failed: {problem}")

    def _arguments(self, x: Any, inputs: Any) -> tuple[jax.Array, jax.Array | None]:
        """The initial states and the inputs, checked, and on the device of the layer's arrays."""
        cells = flatten(self).cells

        def placed(array: Any) -> jax.Array:
            return on_device_of(array, cells[0].array) if cells else as_array(array)

        if isinstance(x, tuple) and len(x) == 2 and inputs is None:
            x, inputs = x
        if self.initial is None:
            y0 = placed(x)
        elif inputs is None:
            inputs = placed(x)
            y0 = jnp.broadcast_to(self.initial.value, (*inputs.shape[:1], *self.initial.shape))
        else:
            raise TypeError("This ODE holds its initial state. Call it on the inputs alone.")
        if y0.ndim < 2:
            raise ValueError(f"ODE needs initial states of shape (batch, n), got shape {y0.shape}.")
        if not self.input_times:
            if inputs is not None:
                raise TypeError("ODE got inputs, but was built without input_times and input_indices.")
            return y0, None
        if max(self.input_indices) >= y0.shape[-1]:
            raise ValueError(f"ODE overwrites component {max(self.input_indices)}, but the state has {y0.shape[-1]}.")
        expected = (len(y0), len(self.input_times), *y0.shape[1:-1], len(self.input_indices))
        inputs = None if inputs is None else placed(inputs)
        if inputs is None or inputs.shape != expected:
            found = "none" if inputs is None else f"shape {inputs.shape}"
            raise ValueError(f"ODE needs inputs of shape {expected}, for batch, times and components, got {found}.")
        return y0, inputs

    def _derivative(self, t: jax.Array, y: jax.Array) -> jax.Array:
        slope, writes = call_pure(self.rhs, *((t, y) if self.time_dependent else (y,)))
        if writes:
            raise RuntimeError(
                "ODE: the right-hand side writes State, as Dropout and BatchNorm do in training mode. A solver "
                "needs a fixed function of the state: move such layers out of the right-hand side."
            )
        if getattr(slope, "shape", None) != y.shape:
            found = getattr(slope, "shape", type(slope).__name__)
            raise ValueError(f"ODE: the right-hand side must return the state's shape {y.shape}, got {found}.")
        if jnp.iscomplexobj(slope) and not jnp.iscomplexobj(y):
            raise TypeError("ODE: the right-hand side is complex but the state is real. Pass a complex state.")
        return as_array(slope).astype(y.dtype)

    def _leg(self, y: jax.Array, start: jax.Array, saves: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One trajectory from `start` through `saves`, and whether the solver got there."""
        diffrax = _diffrax()
        options = {}
        if self.step is None:
            controller = diffrax.PIDController(self.rtol, self.atol)
        else:
            controller = diffrax.ConstantStepSize()
            if self.solver in _IMPLICIT:
                options["root_finder"] = diffrax.VeryChord(self.rtol, self.atol)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: self._derivative(t, y)),
            getattr(diffrax, self.solver.capitalize())(**options),
            start,
            saves[-1],
            None if self.step is None else jnp.asarray(self.step, start.dtype),
            y,
            saveat=diffrax.SaveAt(ts=saves),
            stepsize_controller=controller,
            adjoint=diffrax.ForwardMode() if self.forward_mode else diffrax.RecursiveCheckpointAdjoint(),
            max_steps=self.max_steps,
            throw=False,
        )
        return solution.ys, (solution.result == diffrax.RESULTS.successful) & jnp.isfinite(solution.ys).all()


class _Plan(NamedTuple):
    """The time span cut into legs at the overwrites, with equally many saves in each so that one loop runs all."""

    starts: np.ndarray
    # For each leg, the save times strictly inside it, padded with its end, which is always last.
    saves: np.ndarray
    # Where each save time lies among the initial state and then the saves of all legs.
    rows: np.ndarray


def _plan(ode: ODE, dtype: Any) -> _Plan:
    edges = np.unique([ode.t0, *ode.input_times, ode.save_times[-1]])
    if (np.diff(edges.astype(dtype)) <= 0).any():
        raise ValueError(f"ODE: {dtype} cannot tell the times {edges.tolist()} apart. Shift them or use float64.")
    times = np.array(ode.save_times)
    inside = [times[(start < times) & (times < end)] for start, end in itertools.pairwise(edges)]
    width = max(map(len, inside)) + 1
    saves = np.repeat(edges[1:, None], width, axis=1)
    for leg, leg_times in enumerate(inside):
        saves[leg, : len(leg_times)] = leg_times
    # The last match for a leg's end is the one that shows the overwrite.
    rows = np.searchsorted([ode.t0, *saves.ravel()], times, side="right") - 1
    return _Plan(edges[:-1].astype(dtype), saves.astype(dtype), rows)


@jax.jit
def _solve(ode: ODE, y0: jax.Array, inputs: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The saved states, and whether each trajectory was solved."""
    cells = [cell for cell in flatten(ode).cells if not cell.slot.is_state]
    dtype = jnp.result_type(*jax.tree.leaves((y0, inputs)), *(cell.array for cell in cells), float)
    wide = jnp.promote_types(dtype, jnp.float32)
    plan = _plan(ode, jnp.finfo(wide).dtype)
    indices = np.array(ode.input_indices, int)
    at_start = int(ode.input_times[:1] == (ode.t0,))
    # The input that ends each leg. The last leg may have none.
    numbers = np.arange(len(plan.starts)) + at_start

    def trajectory(y: jax.Array, values: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        def overwritten(y: jax.Array, number: Any) -> jax.Array:
            if values is None:
                return y
            new = values[jnp.minimum(number, len(values) - 1)].astype(wide)
            return jnp.where(number < len(values), y.at[..., indices].set(new), y)

        def advance(y: jax.Array, leg: Any) -> tuple[jax.Array, Any]:
            start, saves, number = leg
            states, solved = ode._leg(y, start, saves)
            y = overwritten(states[-1], number)
            return y, (states.at[-1].set(y), solved)

        y = overwritten(y, 0) if at_start else y
        states, solved = jax.lax.scan(advance, y, (plan.starts, plan.saves, numbers))[1]
        return jnp.concatenate([y[None], states.reshape(-1, *y.shape)])[plan.rows], solved.all()

    states, solved = jax.vmap(trajectory)(y0.astype(wide), inputs)
    return states.astype(dtype), solved


def _checked_times(name: str, times: Any, t0: float) -> tuple[float, ...]:
    array = np.asarray(times, float)
    if array.ndim != 1 or not np.isfinite([t0, *array]).all() or (np.diff(array) <= 0).any() or (array < t0).any():
        raise ValueError(f"ODE: {name} must be a sequence of increasing, finite times from t0={t0} on, got {times!r}.")
    return tuple(array.tolist())


def _snapped(time: float, input_times: tuple[float, ...], t0: float) -> float:
    """The input time that `time` equals but for rounding, which must not decide on which side of it a save falls."""
    nearest = min(input_times, key=lambda other: abs(other - time), default=time)
    return nearest if abs(nearest - time) <= _SAME_TIME * (nearest - t0) else time


def _diffrax() -> Any:
    try:
        import diffrax
    except ImportError as error:
        raise ImportError("sn.ODE needs Diffrax, from the `ode` extra: pip install 'sennit[ode]'.") from error
    return diffrax
