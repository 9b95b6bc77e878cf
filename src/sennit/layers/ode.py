"""A layer that solves an ordinary differential equation, on Diffrax."""

import operator
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.core.arrays import concrete
from sennit.core.errors import require_sizes
from sennit.core.module import Module
from sennit.core.param import Variable, as_array
from sennit.core.stateful import call_pure
from sennit.core.traversal import flatten
from sennit.core.types import ArrayInput, PyTree
from sennit.layers.chain import Layer, require_layers
from sennit.layers.ode_times import checked_times, cut_into_legs, snapped
from sennit.layers.ode_tracing import Trace
from sennit.layers.weights import as_input, checked_weight, parameter_dtypes

_EXPLICIT = ("euler", "heun", "bosh3", "tsit5", "dopri5", "dopri8")
_IMPLICIT = ("kvaerno3", "kvaerno5")
_RTOL = 1e-4
_ATOL = 1e-6


class ODE(Module):
    """Solve `dy/dt = rhs(y)` for each item of a batch, each with its own step sizes.

    The solver works in at least float32, and multiplies matrices at full precision on every device. A solve that runs
    out of steps or leaves the finite numbers raises, under `jit` too. A very stiff system needs float64 or a large
    `atol`: in float32, rounding in the slope can cost the implicit solvers a hundred times the steps.

    The layer needs Diffrax: `pip install 'sennit[ode]'`. An exported function cannot raise, so for `jax.export` start
    Python with `EQX_ON_ERROR=nan` in its environment. A failed solve then gives NaN.

    Args:
        rhs: A layer or a function that sees the state of one trajectory, without a batch axis. It cannot write
            `State`.
        save_times: The increasing times at which to return the state.
        t0: The time of the initial state.
        input_times: The times at which inputs overwrite a part of the state. A save at such a time, `t0` included,
            shows the state after the overwrite. Times that differ only by float32 rounding count as equal.
        input_indices: The components of the state that the inputs overwrite.
        initial: A `Param` or `State` that starts every trajectory. The layer is then called on its inputs alone.
        time_dependent: Whether to call the right-hand side as `rhs(t, y)`.
        solver: One of euler, heun, bosh3, tsit5, dopri5 and dopri8, or for stiff systems kvaerno3 and kvaerno5.
        rtol: The relative tolerance of the adaptive steps.
        atol: Their absolute tolerance.
        step: A fixed step size, in place of adaptive steps.
        max_steps: The most steps that the solver may take between two overwrites.
        forward_mode: Whether to support `jax.jvp` and `jax.jacfwd`, in place of `jax.grad`.

    Example:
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
        rtol: float = _RTOL,
        atol: float = _ATOL,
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
        self.input_times = checked_times("input_times", input_times, self.t0)
        saves = checked_times("save_times", save_times, self.t0)
        self.save_times = tuple(snapped(time, self.input_times, self.t0) for time in saves)
        self.input_indices = tuple(map(operator.index, input_indices))
        self.time_dependent = bool(time_dependent)
        self.solver = solver
        self.rtol = float(rtol)
        self.atol = float(atol)
        self.step = None if step is None else float(step)
        self.max_steps = int(max_steps)
        self.forward_mode = bool(forward_mode)
        self._check_times()
        self._check_solver()

    def _check_times(self) -> None:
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

    def _check_solver(self) -> None:
        if self.solver not in _EXPLICIT + _IMPLICIT:
            raise ValueError(f"ODE: solver must be one of {', '.join(_EXPLICIT + _IMPLICIT)}, got {self.solver!r}.")
        if self.solver == "euler" and self.step is None:
            raise ValueError("ODE: euler has no error estimate, so it needs a fixed step=.")
        if self.step is not None and not self.step > 0:
            raise ValueError(f"ODE: step must be positive, got {self.step}.")
        if not (self.rtol >= 0 and self.atol > 0):
            raise ValueError(f"ODE needs rtol ≥ 0 and atol > 0, got rtol={self.rtol} and atol={self.atol}.")
        if self.step is not None and self.solver in _EXPLICIT and (self.rtol, self.atol) != (_RTOL, _ATOL):
            warnings.warn(
                f"ODE: with step={self.step}, {self.solver} ignores rtol and atol. Leave out step= for adaptive steps.",
                stacklevel=4,
            )

    def __call__(self, x: ArrayInput, inputs: ArrayInput | None = None) -> Array:
        """Solve from `t0` to the last save time.

        Args:
            x: The initial states, of shape `(batch, n)`, or the tuple `(states, inputs)`. If the layer holds an
                `initial` state, the inputs.
            inputs: What overwrites the state, of shape `(batch, len(input_times), len(input_indices))`.

        Returns:
            The states at the save times, of shape `(batch, len(save_times), n)`.
        """
        y0, given = self._arguments(x, inputs)
        dtype = jnp.result_type(*jax.tree.leaves((y0, given)), *parameter_dtypes(self), float)
        y0 = y0.astype(jnp.promote_types(dtype, jnp.float32))
        time = jax.ShapeDtypeStruct((), jnp.finfo(y0.dtype).dtype)
        state = jax.ShapeDtypeStruct(y0.shape[1:], y0.dtype)
        # The noise of a GPU's shortened products would look like error to the choice of step size.
        with jax.default_matmul_precision("highest"):
            states, solved = _solve(self, Trace.of(ODE._slope, self, time, state), y0, given)
        return self._if_solved(states.astype(dtype), solved)

    def _arguments(self, x: ArrayInput, inputs: ArrayInput | None) -> tuple[Array, Array | None]:
        """The initial states and the inputs, checked, and on the device of the layer's arrays."""
        if isinstance(x, tuple) and len(x) == 2 and inputs is None:
            x, inputs = x
        first_array = next(iter(flatten(self).arrays), None)
        y0 = as_input(x, first_array)
        given = None if inputs is None else as_input(inputs, first_array)
        if self.initial is not None:
            if given is not None:
                raise TypeError("This ODE holds its initial state. Call it on the inputs alone.")
            given = y0
            y0 = jnp.broadcast_to(self.initial.value, (*given.shape[:1], *self.initial.shape))
        self._check_shapes(y0, given)
        return y0, given

    def _check_shapes(self, y0: Array, inputs: Array | None) -> None:
        if y0.ndim < 2:
            raise ValueError(f"ODE needs initial states of shape (batch, n), got shape {y0.shape}.")
        if not self.input_times:
            if inputs is not None:
                raise TypeError("ODE got inputs, but was built without input_times and input_indices.")
            return
        batch, *other_axes, n = y0.shape
        if max(self.input_indices) >= n:
            raise ValueError(f"ODE overwrites component {max(self.input_indices)}, but the state has {n}.")
        expected = (batch, len(self.input_times), *other_axes, len(self.input_indices))
        if inputs is None or inputs.shape != expected:
            found = "none" if inputs is None else f"shape {inputs.shape}"
            raise ValueError(f"ODE needs inputs of shape {expected}, for batch, times and components, got {found}.")

    def _slope(self, t: Array, y: Array) -> Array:
        arguments = (t, y) if self.time_dependent else (y,)
        slope, writes = call_pure(self.rhs, *arguments)
        if writes:
            raise RuntimeError(
                "ODE: the right-hand side writes State, as Dropout and BatchNorm do in training mode. A solver "
                "needs a fixed function of the state: move such layers out of the right-hand side."
            )
        found = getattr(slope, "shape", type(slope).__name__)
        if found != y.shape:
            raise ValueError(f"ODE: the right-hand side must return the state's shape {y.shape}, got {found}.")
        if jnp.iscomplexobj(slope) and not jnp.iscomplexobj(y):
            raise TypeError("ODE: the right-hand side is complex but the state is real. Pass a complex state.")
        return as_array(slope).astype(y.dtype)

    def _if_solved(self, states: Array, solved: Array) -> Array:
        """`states`, or an error if any trajectory was not solved."""
        remedy = "use float64 or a larger atol" if self.solver in _IMPLICIT else "use solver='kvaerno5'"
        problem = (
            f"the solver took more than max_steps={self.max_steps} steps or met values that are not finite. The "
            f"solution may blow up. If not, raise max_steps or rtol, or for a stiff system {remedy}."
        )
        known = concrete(solved)
        if known is None:
            import equinox  # Diffrax depends on it.

            # As a factor, the check stays in a compiled gradient that has no other use for the solution.
            return states * equinox.error_if(jnp.ones((), states.dtype), ~solved.all(), f"ODE failed: {problem}")
        failed = np.flatnonzero(~np.asarray(known))
        if failed.size:
            raise RuntimeError(f"ODE failed for batch item {failed[0]}: {problem}")
        return states


@jax.jit
def _solve(ode: ODE, slope: Trace, y0: Array, inputs: Array | None) -> tuple[Array, Array]:
    """The saved states, and whether each trajectory was solved."""
    legs = cut_into_legs(ode.t0, ode.input_times, ode.save_times, jnp.finfo(y0.dtype).dtype)
    has_input_at_start = ode.input_times[:1] == (ode.t0,)
    # The number of the input that ends each leg. The last leg may have none.
    input_numbers = np.arange(len(legs.starts)) + has_input_at_start
    each_leg: PyTree = (legs.starts, legs.saves, input_numbers)

    def trajectory(y: Array, values: Array | None) -> tuple[Array, Array]:
        def advance(y: Array, leg: PyTree) -> tuple[Array, PyTree]:
            start, saves, number = leg
            states, solved = _solve_leg(ode, lambda t, y: slope(ode, t, y), y, start, saves)
            y = _overwritten(states[-1], ode.input_indices, values, number)
            return y, (states.at[-1].set(y), solved)

        if has_input_at_start:
            y = _overwritten(y, ode.input_indices, values, 0)
        _, (states, solved) = jax.lax.scan(advance, y, each_leg)
        all_states = jnp.concatenate([y[None], states.reshape(-1, *y.shape)])
        return all_states[legs.rows], solved.all()

    return jax.vmap(trajectory)(y0, inputs)


def _overwritten(y: Array, indices: Sequence[int], values: Array | None, number: Array | int) -> Array:
    """`y` with `values[number]` at `indices`, if there is such an input."""
    if values is None:
        return y
    new = values[jnp.minimum(number, len(values) - 1)].astype(y.dtype)
    return jnp.where(number < len(values), y.at[..., np.array(indices)].set(new), y)


def _solve_leg(
    ode: ODE, slope: Callable[[Array, Array], Array], y: Array, start: Array, saves: Array
) -> tuple[Array, Array]:
    """One trajectory from `start` through `saves`, and whether the solver got there."""
    diffrax = _diffrax()
    options = {}
    if ode.step is None:
        first_step = None
        controller = diffrax.PIDController(ode.rtol, ode.atol)
    else:
        first_step = jnp.asarray(ode.step, start.dtype)
        controller = diffrax.ConstantStepSize()
        if ode.solver in _IMPLICIT:
            options["root_finder"] = diffrax.VeryChord(ode.rtol, ode.atol)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, state, _: slope(jnp.asarray(t, start.dtype), state)),
        getattr(diffrax, ode.solver.capitalize())(**options),
        t0=start,
        t1=saves[-1],
        dt0=first_step,
        y0=y,
        saveat=diffrax.SaveAt(ts=saves),
        stepsize_controller=controller,
        adjoint=diffrax.ForwardMode() if ode.forward_mode else diffrax.RecursiveCheckpointAdjoint(),
        max_steps=ode.max_steps,
        throw=False,
    )
    is_solved = (solution.result == diffrax.RESULTS.successful) & jnp.isfinite(solution.ys).all()
    return solution.ys, is_solved


def _diffrax() -> ModuleType:
    try:
        import diffrax
    except ImportError as error:
        raise ImportError("sn.ODE needs Diffrax, from the `ode` extra: pip install 'sennit[ode]'.") from error
    return diffrax
