"""Compiling a function whose arrays lie on several devices.

One `jax.jit` runs on one device. So the function is traced once, every operation in the trace is given a
device, and each stretch of work on one device is compiled by itself, with transfers in between.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from sennit.core.arrays import committed_device, concrete, is_traced
from sennit.core.layout import Layout
from sennit.core.traversal import flatten, unflatten


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, for a function whose arguments lie on several devices or that moves arrays between them.

    Each operation runs where its parameters are. The result can be differentiated. Inside a `jax.jit`, `scan`
    or `vmap` it is an ordinary function on that transformation's one device. Ties hold within and between the
    arguments, and all that is not an array is static.

    >>> model = sn.Chain(sn.to(sn.Dense(1, 1), "cpu:1"), sn.cpu, sn.cpu(sn.Dense(1, 1)))
    >>> sn.jit(lambda m, x: m(x))(model, jnp.ones((4, 1))).devices()
    {CpuDevice(id=0)}
    """

    @staged
    def on_arrays(given: _Taken) -> _Taken:
        args, kwargs = unflatten(given.layout, given.arrays)
        result = flatten(f(*args, **kwargs))
        return _Taken(result.layout, result.arrays)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given = flatten((args, kwargs))
        result = on_arrays(_Taken(given.layout, given.arrays))
        return unflatten(result.layout, result.arrays)

    return call


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["layout"])
@dataclasses.dataclass
class _Taken:
    layout: Layout
    arrays: list[Any]


def staged(f: Callable[..., Any], homes: Sequence[Any] = ()) -> Callable[..., Any]:
    """`jit` for plain pytrees of arrays, with the first leaves of the result delivered to the devices in `homes`."""
    programs: dict[Any, tuple[_Program, Any]] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = jax.tree.flatten((args, kwargs))
        if any(is_traced(leaf) and concrete(leaf) is None for leaf in leaves):
            return f(*args, **kwargs)
        devices = tuple(map(committed_device, leaves))
        key = (treedef, devices, tuple(map(jax.typeof, leaves)))
        if key not in programs:
            traced, result = jax.make_jaxpr(f, return_shape=True)(*args, **kwargs)
            programs[key] = _Program(traced, devices, homes), jax.tree.structure(result)
        program, result_treedef = programs[key]
        return result_treedef.unflatten(program(leaves))

    return call


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a trace, those inside loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


def destination(equation: Any) -> Any:
    """The one device that an operation moves its operands to, or None."""
    if equation.primitive.name != "device_put":
        return None
    targets = [target for target in equation.params["devices"] if target is not None]
    devices = {device for target in targets for device in getattr(target, "device_set", [target])}
    return devices.pop() if len(devices) == 1 and isinstance(next(iter(devices)), jax.Device) else None


class _Stage(NamedTuple):
    device: Any
    inputs: list[Any]
    outputs: list[Any]
    run: Callable[..., Any]
    expired: list[Any]


class _Program:
    def __init__(self, traced: Any, devices: Sequence[Any], homes: Sequence[Any]) -> None:
        jaxpr, self._constants = traced.jaxpr, list(traced.consts)
        self._inputs, self._outputs, self._homes = [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, homes
        given = dict(zip(self._inputs, [*map(committed_device, self._constants), *devices]))
        eqns = [part for equation in jaxpr.eqns for part in _one_move_each(equation)]
        self._stages = _compile(jaxpr, _schedule(eqns, _assign(eqns, given)))

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self._inputs, [*self._constants, *arguments]))
        for stage in self._stages:
            operands = [_moved(values[var], stage.device) for var in stage.inputs]
            with jax.default_device(stage.device):
                values.update(zip(stage.outputs, stage.run(*operands)))
            for var in stage.expired:
                del values[var]
        results = [
            jax.numpy.asarray(var.val, getattr(var.aval, "dtype", None))
            if isinstance(var, core.Literal)
            else values[var]
            for var in self._outputs
        ]
        results[: len(self._homes)] = map(_moved, results, self._homes)
        return results


def _one_move_each(equation: Any) -> list[Any]:
    if equation.primitive.name != "device_put":
        return [equation]
    return [
        equation.replace(
            invars=[source], outvars=[target], params={k: v[n : n + 1] for k, v in equation.params.items()}
        )
        for n, (source, target) in enumerate(zip(equation.invars, equation.outvars))
    ]


def _moved(value: Any, device: Any) -> Any:
    return value if committed_device(value) is device else jax.device_put(value, device)


def _operands(equation: Any) -> list[Any]:
    return [var for var in equation.invars if not isinstance(var, core.Literal)]


def _assign(eqns: Sequence[Any], given: dict[Any, Any]) -> list[Any]:
    """A device for each operation. The choice decides speed and memory, never the result.

    An operation follows its oldest placed operand. Forwards that is a parameter rather than an activation, and
    backwards a saved activation rather than a cotangent. Scalars are cheap to move, so they lead only each other.
    """
    where = {var: device for var, device in given.items() if device is not None}
    age: dict[Any, int] = defaultdict(int)
    devices = []
    for equation in eqns:
        operands = _operands(equation)
        placed = [var for var in operands if var in where]
        leader = min(placed, key=lambda var: (not getattr(var.aval, "shape", ()), age[var]), default=None)
        device = destination(equation) or where.get(leader)
        devices.append(device)
        for var in equation.outvars:
            # Rearranging one array, as a view does, leaves it as old as it was.
            age[var] = max((age[operand] for operand in operands), default=0) + (len(operands) > 1)
            if device is not None:
                where[var] = device
    # What depends on nothing placed is computed where it is needed, or by default if it is about to be moved.
    default = jax.local_devices()[0]
    wanted: dict[Any, Any] = {}
    for index, equation in reversed(list(enumerate(eqns))):
        devices[index] = devices[index] or next((wanted[v] for v in equation.outvars if v in wanted), default)
        wanted.update(dict.fromkeys(_operands(equation), default if destination(equation) else devices[index]))
    return devices


def _schedule(eqns: Sequence[Any], devices: list[Any]) -> list[tuple[Any, list[Any]]]:
    """Group operations by device and by the number of transfers that they must wait for."""
    made: dict[Any, tuple[int, Any]] = {}
    groups: dict[tuple[int, Any], list[Any]] = defaultdict(list)
    for equation, device in zip(eqns, devices):
        sources = [made[var] for var in _operands(equation) if var in made]
        group = max((level + (source is not device) for level, source in sources), default=0), device
        made.update(dict.fromkeys(equation.outvars, group))
        if destination(equation):  # The transfer into the stage has done the move.
            nowhere = (None,) * len(equation.invars)
            equation = equation.replace(params={**equation.params, "devices": nowhere, "srcs": nowhere})
        groups[group].append(equation)
    return [(group[1], groups[group]) for group in sorted(groups, key=lambda group: group[0])]


def _compile(jaxpr: Any, groups: list[tuple[Any, list[Any]]]) -> list[_Stage]:
    needed = {var for var in jaxpr.outvars if not isinstance(var, core.Literal)}
    stages = []
    for device, eqns in reversed(groups):
        made = dict.fromkeys(var for equation in eqns for var in equation.outvars)
        inputs = list(dict.fromkeys(var for equation in eqns for var in _operands(equation) if var not in made))
        outputs = [var for var in made if var in needed]
        effects = frozenset().union(*(equation.effects for equation in eqns))
        part = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=eqns, effects=effects)
        run = jax.jit(functools.partial(jax.core.eval_jaxpr, part, []))
        stages.append(_Stage(device, inputs, outputs, run, [var for var in inputs if var not in needed]))
        needed.update(inputs)
    return stages[::-1]
