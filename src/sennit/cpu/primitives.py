"""Making a JAX primitive. All that Sennit's fast paths use of JAX's interpreters and private names is here."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sennit.cpu.switch import assumption, require


class Target(NamedTuple):
    """What a program is compiled for."""

    is_cpu: bool
    is_one_device: bool
    is_exported: bool


ONE_CPU = Target(is_cpu=True, is_one_device=True, is_exported=False)


class Rules(NamedTuple):
    """What defines an operation. Each function also takes the operation's hashable options, by keyword.

    Attributes:
        name: For jaxprs.
        result: Takes the arguments' types, and gives a `ShapeDtypeStruct` or a list of them.
        lower: Takes a `Target` and the arrays, and computes the result. It is traced when the program is compiled.
        batch: Takes the arrays and their mapped axes, and gives the result and its mapped axis.
        transpose: Only for an operation that is linear in each of its first two arguments, while the others are
            indices. Takes which of the two is unknown, the cotangent and the arguments, of which the unknown one is
            only a shape, and gives that one's cotangent. Without it there is no derivative.
        stands_for: JAX's own product, as which `checkify`, `jet` and the policies of `jax.checkpoint` treat this one.
        has_many_results: Whether the result is a list.
    """

    name: str
    result: Callable[..., Any]
    lower: Callable[..., Any]
    batch: Callable[..., tuple[Any, Any]]
    transpose: Callable[..., Array] | None = None
    stands_for: str | None = None
    has_many_results: bool = False


def new_primitive(rules: Rules) -> Any:
    """A primitive with these rules. Ask `primitives_work` first."""
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir

    primitive = Primitive(rules.name)
    primitive.multiple_results = rules.has_many_results

    @functools.partial(jax.jit, static_argnames="options")
    def compiled(*arrays: Array, options: tuple[tuple[str, Any], ...]) -> Any:
        return primitive.bind(*arrays, **dict(options))

    def run(*arrays: Array, **options: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(*arrays, options=tuple(options.items()))

    def result_type(*types: Any, **options: Any) -> Any:
        return jax.tree.map(lambda spec: jax.core.ShapedArray(spec.shape, spec.dtype), rules.result(*types, **options))

    def lower(context: Any, *values: Any, **options: Any) -> Any:
        module = context.module_context
        target = Target(
            is_cpu=tuple(module.platforms) == ("cpu",),
            is_one_device=getattr(module.axis_context, "num_devices", None) == 1,
            is_exported=module.lowering_parameters.for_export,
        )
        function = functools.partial(rules.lower, target, **options)
        return mlir.lower_fun(function, multiple_results=rules.has_many_results)(context, *values)

    primitive.def_impl(run)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = rules.batch
    if rules.transpose is not None:
        _make_bilinear(primitive, rules.transpose)
    if rules.stands_for is not None:
        _stand_in(primitive, getattr(jax.lax, f"{rules.stands_for}_p"))
    return primitive


def _make_bilinear(primitive: Any, transposed: Callable[..., Array]) -> None:
    from jax.interpreters import ad

    def derivative(arrays: Sequence[Array], tangents: Sequence[Any], **options: Any) -> tuple[Array, Array]:
        result = primitive.bind(*arrays, **options)
        changes = [
            primitive.bind(*arrays[:place], tangent, *arrays[place + 1 :], **options)
            for place, tangent in enumerate(tangents[:2])
            if not isinstance(tangent, ad.Zero)
        ]
        return result, functools.reduce(operator.add, changes) if changes else jnp.zeros_like(result)

    def transpose(cotangent: Any, *arguments: Any, **options: Any) -> list[Array | None]:
        cotangents: list[Array | None] = [None] * len(arguments)
        if not isinstance(cotangent, ad.Zero):
            unknown = 0 if ad.is_undefined_primal(arguments[0]) else 1
            known = [argument.aval if place == unknown else argument for place, argument in enumerate(arguments)]
            cotangents[unknown] = transposed(unknown, cotangent, *known, **options)
        return cotangents

    ad.primitive_jvps[primitive] = derivative
    ad.primitive_transposes[primitive] = transpose


def _stand_in(primitive: Any, product: Any) -> None:
    """These tools go by lists of primitives. Their rules for JAX's own product take the primitive as an argument."""
    from jax.extend.core import Var
    from jax.interpreters.partial_eval import partial_eval_jaxpr_custom_rules

    checks = importlib.import_module("jax._src.checkify").error_checks
    namesake = SimpleNamespace(name=product.name, bind=primitive.bind, multiple_results=primitive.multiple_results)
    checks[primitive] = functools.partial(checks[product].func, namesake)

    def save_or_recompute(policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Any) -> Any:
        count = len(equation.outvars)
        residuals = [atom for atom, has in zip(equation.invars, at_hand) if isinstance(atom, Var) and not has]
        if any(unknown):
            return None, equation, [True] * count, [True] * count, residuals
        types = (atom.aval for atom in equation.invars)
        verdict = policy(product, *types, dimension_numbers=(((1,), (0,)), ((), ())))
        if verdict is True or verdict is importlib.import_module("jax.ad_checkpoint").Saveable:
            return equation, None, [False] * count, [False] * count, []
        return equation, equation, [False] * count, [True] * count, residuals

    partial_eval_jaxpr_custom_rules[primitive] = save_or_recompute

    def taylor_series(arrays: Sequence[Array], series: Sequence[Any], **options: Any) -> Any:
        of_factors = SimpleNamespace(bind=lambda *factors: primitive.bind(*factors, *arrays[2:], **options))
        return jet_rules[product].func(of_factors, arrays[:2], series[:2])

    with contextlib.suppress(ImportError):  # JAX may drop an experimental tool, and then nobody misses its rule.
        jet_rules = importlib.import_module("jax.experimental.jet").jet_rules
        if not primitive.multiple_results:
            jet_rules[primitive] = taylor_series


@assumption("JAX's interface for primitives")
def primitives_work() -> None:
    """Whether a primitive from `new_primitive` can be transformed and lowered. Nothing is compiled."""
    from jax.experimental import checkify

    targets = []

    def lower(target: Target, first: Array, second: Array) -> Array:
        targets.append(target)
        return jax.lax.mul(first, second)

    rules = Rules(
        "trial",
        result=lambda first, second: first,
        lower=lower,
        batch=lambda arrays, axes: (trial.bind(*jnp.broadcast_arrays(*arrays)), 0),
        transpose=lambda unknown, cotangent, *factors: trial.bind(cotangent, factors[1 - unknown]),
        stands_for="dot_general",
    )
    trial = new_primitive(rules)
    gradient = jax.grad(jax.checkpoint(lambda x: trial.bind(trial.bind(x, x), x)))
    pair = jax.ShapeDtypeStruct((2,), np.float32)
    jax.eval_shape(checkify.checkify(trial.bind, checkify.nan_checks), pair, pair)
    jax.jit(jax.vmap(gradient)).trace(pair).lower(lowering_platforms=("cpu",))
    require(set(targets) == {ONE_CPU}, f"a program for one CPU was taken for {set(targets)}")
