"""Compiling a function whose arrays lie on several devices.

One `jax.jit` runs on one device. So the function is traced once, every operation in the trace is given a
device, and each stretch of work on one device is compiled by itself, with transfers in between.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from sennit.core.arrays import committed_device, concrete, is_traced
from sennit.core.layout import Branch, Layout, Node, Site, descend, is_module
from sennit.core.tracing import without_mailboxes
from sennit.core.traversal import flatten, unflatten
from sennit.devices.scheduling import Group, moved_values, operands, schedule

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def jit(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `jax.jit`, for a function whose arguments lie on several devices or that moves arrays between them.

    Each operation runs where its parameters are. A result in the shape of a model among the arguments, such as its
    gradient, is placed as that model is, unless `f` moves it. Inside a `jax.jit`, `scan` or `vmap` the result is an
    ordinary function on that transformation's one device.

    Args:
        f: A function of any models and arrays. Ties hold within and between the arguments, and all that is not an
            array is static.

    Returns:
        The compiled function, which can be differentiated.

    Example:
        >>> model = sn.Chain(sn.to(sn.Dense(1, 1), "cpu:1"), sn.cpu, sn.cpu(sn.Dense(1, 1)))
        >>> sn.jit(lambda m, x: m(x))(model, jnp.ones((4, 1))).devices()
        {CpuDevice(id=0)}
    """

    @functools.partial(staged, default_homes=_homes_like_arguments)
    def on_arrays(parameters: dict[int, jax.Array], rest: _Parts) -> _Parts:
        arrays = [parameters.get(index, array) for index, array in enumerate(rest.arrays)]
        args, kwargs = unflatten(rest.layout, arrays)
        result = flatten(f(*args, **kwargs))
        return _Parts(result.layout, result.arrays)

    @functools.wraps(f, updated=())
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        given = flatten((args, kwargs))
        arrays = given.arrays
        parameters = {index: arrays[index] for index, (_, site) in enumerate(given.layout.homes) if not site.bare}
        rest = [None if index in parameters else array for index, array in enumerate(arrays)]
        result = on_arrays(parameters, _Parts(given.lent_layout(), rest))
        return unflatten(result.layout, result.arrays)

    return call


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["layout"])
@dataclasses.dataclass
class _Parts:
    layout: Layout
    arrays: list[Any]


def _homes_like_arguments(result: _Parts, parameters: dict[int, jax.Array], rest: _Parts) -> dict[int, jax.Device]:
    """For each array of `result` that lies in a tree with the shape of a model argument, that model's device."""
    arrays = [parameters.get(index, array) for index, array in enumerate(rest.arrays)]

    def outline(node: Node, values: list[Any]) -> tuple[Hashable, list[int]]:
        slots = {path: site.slot for path, site in descend(node) if isinstance(site, Site)}
        return tuple((path, values[slot].shape) for path, slot in slots.items()), list(slots.values())

    arguments = [node for part in rest.layout.root.children for node in part.children]  # type: ignore[union-attr]
    models = [node for node in arguments if is_module(node) or (node is arguments[0] and isinstance(node, Branch))]
    slots_by_outline = dict(outline(model, arrays) for model in reversed(models))
    homes = {}
    for node in result.layout.nodes.values():
        shapes, slots = outline(node, result.arrays)
        for slot, source in zip(slots, slots_by_outline.get(shapes, ())):
            if (device := committed_device(arrays[source])) is not None:
                homes[slot] = device
    return homes


def staged(
    f: Callable[..., Result],
    homes: Sequence[jax.Device | None] = (),
    default_homes: Callable[..., dict[int, jax.Device]] = lambda *_: {},
) -> Callable[..., Result]:
    """`jit` for plain pytrees of arrays.

    Args:
        f: A function whose first argument holds the parameters, to which the other arrays are brought.
        homes: The devices to deliver the first leaves of the result to.
        default_homes: From the result's shapes and the arguments, devices for leaves that `f` does not move itself.
    """
    programs: dict[Hashable, tuple[_Program, Any]] = {}

    def call(*args: Any) -> Result:
        leaves, structure = jax.tree.flatten(args)
        if any(is_traced(leaf) and concrete(leaf) is None for leaf in leaves):
            return f(*args)
        devices = tuple(map(committed_device, leaves))
        key = structure, devices, tuple(map(jax.typeof, leaves)), _settings()
        if key not in programs:
            with without_mailboxes():
                traced, result = jax.make_jaxpr(f, return_shape=True)(*args)
            parameter_count = len(jax.tree.leaves(args[:1]))
            moved, outputs = moved_values(traced.eqns), traced.jaxpr.outvars
            wanted = default_homes(result, *args).items()
            all_homes: dict[int, jax.Device | None] = {
                i: home for i, home in wanted if isinstance(outputs[i], Literal) or outputs[i] not in moved
            }
            all_homes |= dict(enumerate(homes))
            programs[key] = _Program(traced, devices, parameter_count, all_homes), jax.tree.structure(result)
        program, result_structure = programs[key]
        return result_structure.unflatten(program(leaves))

    return call


def equations(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Every operation of a trace, those inside loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


def _settings() -> Hashable:
    """The settings of JAX under which one function gives different traces."""
    names = ("jax_default_matmul_precision", "jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
    return tuple(getattr(jax.config, name, None) for name in names)


class _Stage(NamedTuple):
    """One compiled stretch of work. `expired` are the inputs that no later stage needs."""

    device: jax.Device
    inputs: list[Var]
    outputs: list[Var]
    run: Callable[..., list[jax.Array]]
    expired: list[Var]


class _Program:
    def __init__(
        self,
        traced: ClosedJaxpr,
        devices: Sequence[jax.Device | None],
        parameter_count: int,
        homes: dict[int, jax.Device | None],
    ) -> None:
        jaxpr = traced.jaxpr
        self._constants = list(traced.consts)
        self._inputs = [*jaxpr.constvars, *jaxpr.invars]
        self._outputs = jaxpr.outvars
        self._homes = homes
        all_devices = [*map(committed_device, self._constants), *devices]
        places = {var: device for var, device in zip(self._inputs, all_devices) if device is not None}
        self._stages = _compile(jaxpr, schedule(jaxpr.eqns, places, jaxpr.invars[:parameter_count]))

    def __call__(self, arguments: list[jax.Array]) -> list[jax.Array]:
        values = dict(zip(self._inputs, [*self._constants, *arguments]))
        for stage in self._stages:
            inputs = [_moved(values[var], stage.device) for var in stage.inputs]
            with jax.default_device(stage.device):
                values.update(zip(stage.outputs, stage.run(*inputs)))
            for var in stage.expired:
                del values[var]
        results = [_array_of(var) if isinstance(var, Literal) else values[var] for var in self._outputs]
        for index, home in self._homes.items():
            results[index] = _moved(results[index], home)
        return results


def _array_of(literal: Literal) -> jax.Array:
    return jnp.asarray(literal.val, getattr(literal.aval, "dtype", None))


def _moved(value: jax.Array, device: jax.Device | None) -> jax.Array:
    return value if committed_device(value) is device else jax.device_put(value, device)


def _compile(jaxpr: Jaxpr, groups: list[Group]) -> list[_Stage]:
    """Going backwards shows which of its values each stage must hand on."""
    needed = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
    stages = []
    for device, operations in reversed(groups):
        made = dict.fromkeys(var for operation in operations for var in operation.outvars)
        used = dict.fromkeys(var for operation in operations for var in operands(operation))
        inputs = [var for var in used if var not in made]
        outputs = [var for var in made if var in needed]
        effects = frozenset().union(*(operation.effects for operation in operations))
        part = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=operations, effects=effects)
        run = jax.jit(functools.partial(jax.core.eval_jaxpr, part, []))
        stages.append(_Stage(device, inputs, outputs, run, expired=[var for var in inputs if var not in needed]))
        needed.update(inputs)
    return stages[::-1]
