"""Compile the founding cases, the solvers and each model's training step for an H100, on a machine that has none.

Nothing is run, and XLA does not autotune, so a real card may choose other kernels. It needs `jax[cuda13]`, but no
driver. It fails if a program calls the host, sorts over a fifth of its scores, decodes by a scatter or does not fit.
"""

import argparse
import functools
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies

import sennit as sn
from sennit.core.traversal import flatten
from sennit.devices.meshes import DeviceRow
from sennit.training.engines import MeshEngine
from sennit.training.step import Step, TrainState
from sennit.unsup.fit import autoencoder_recipes, encoding
from sennit.unsup.fit.defaults import RECIPES, choose
from sennit.unsup.fit.metrics import rows_at_once
from sennit.unsup.fit.training_data import open_inputs

CARD_BYTES = 80 * 10**9
MILLION, CARDS = 1 << 20, 8
# A model is built with this many units, and then described with more. No other size may be the same.
FEW_UNITS = 56
H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3352 * 10**9,
    "l2_cache_size": 50 << 20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": CARD_BYTES,
    "cuda_compute_capability": "{ major: 9 }",
}


class Program(NamedTuple):
    """What to compile, and what it promises."""

    lowered: Any
    scores: int = 0
    """How many a card ranks."""
    decoded: tuple[int, ...] | None = None
    """The shape of what must be made without a scatter."""
    whole: int | None = None
    """The size of the smallest array that no card may hold whole."""
    bfloat16: tuple[int, ...] | None = None
    """The shape of the weight that must be multiplied in bfloat16."""
    beside: int = 0
    """The bytes that the run keeps on a card outside this program."""


@functools.cache
def cards(count: int) -> list[jax.Device]:
    card = " ".join(f"{name}: {value}" for name, value in H100.items())
    versions = "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    target = f'gpu_device_info {{ {card} }} platform_name: "CUDA" device_description_str: "NVIDIA H100" {versions}'
    jax.devices()  # This loads the plugin.
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices


def described(tree: Any, row: DeviceRow, units: int = FEW_UNITS) -> Any:
    """Shapes on a row of cards in place of arrays."""

    def describe(array: Any) -> jax.ShapeDtypeStruct:
        shape = tuple(units if length == FEW_UNITS else length for length in array.shape)
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=row.for_parameter(shape))

    return jax.tree.map(describe, tree)


class EngineOfShapes(MeshEngine):
    """The trainer's own step, for a state that is never made."""

    def _start(self, step: Step, arrays: list[jax.Array]) -> TrainState:
        specs = jax.eval_shape(step.start, arrays)
        return jax.tree.map(lambda spec, sharding: spec.update(sharding=sharding), specs, self._shardings(specs))

    def _compile(self, **options: Any) -> None:
        self._on_cpu = False
        super()._compile(**options)


def steps_of(loss: Any, model: Any, optimizer: Any, batch: Any, count: int = 1, units: int = FEW_UNITS) -> Any:
    """The loop of steps that `train` runs."""
    row = DeviceRow(cards(count), count > 1)
    flat = flatten(described(model, row, units))
    engine = EngineOfShapes(Step(loss, flat, optimizer, None, None, None), flat.arrays, cards(count), count > 1)
    shapes = [(2, *array.shape) for array in batch]
    stack = tuple(jax.ShapeDtypeStruct(s, a.dtype, sharding=row.for_batch(s, 1)) for s, a in zip(shapes, batch))
    return engine.many.lower(engine.carry, stack, 2)


def call(function: Callable[..., Any], *arguments: Any) -> Program:
    return Program(jax.jit(function).lower(*described(arguments, DeviceRow(cards(1), False))))


def founding_cases() -> Iterator[tuple[str, Callable[[], Program]]]:
    def step(loss: Any, model: Any, *batch: Any) -> Callable[[], Program]:
        return lambda: Program(steps_of(loss, model, optax.adam(0.01), batch))

    def curvature(model: Any, x: jax.Array) -> Any:
        return sn.diag_hessian(model, x, key=jax.random.key(0))

    encoder, rows, images = sn.Dense(10, 5, jax.nn.relu), jnp.ones((8, 10)), jnp.ones((4, 32, 32, 3))
    yield "a transposed tie", step(lambda m, x: sn.losses.mse(m(x), x), sn.Chain(encoder, encoder.transposed()), rows)
    for model, x in [
        (sn.unsup.AutoEncoder(encoder), rows),
        (sn.unsup.LinearPSD(10, 20), rows),
        (sn.unsup.ConvPSD(5, 3, 8), images),
    ]:
        yield f"{type(model).__name__}: a step", step(lambda m, x: m.loss(x), model, x)
        yield f"{type(model).__name__}: curvature", functools.partial(call, curvature, model, x)
    on_the_card = sn.Chain(sn.Conv((3, 3), 3, 8, jax.nn.relu), sn.GlobalMaxPool(), sn.flatten, sn.Dense(8, 4))
    yield "two devices: the card's part", lambda: call(jax.grad(lambda m, x: m(x).sum()), on_the_card, images)
    unbiased = sn.Chain(sn.Conv((3, 3), 3, 64, bias=False), sn.GlobalMaxPool(), sn.flatten, sn.Dense(64, 10))
    labels = jax.nn.one_hot(jnp.array([8, 5, 9, 2]), 10)
    yield "no bias", step(lambda m, x, y: optax.softmax_cross_entropy(m(x), y).mean(), unbiased, images, labels)
    vector, rebuild = sn.destructure(sn.Chain(sn.Dense(10, 11), sn.Split(sn.Dense(11, 3), sn.Dense(11, 7))))
    yield "a gradient through rebuild", lambda: call(jax.grad(lambda v, x: rebuild(v)(x)[0].sum()), vector, rows)


def solvers() -> Iterator[tuple[str, Callable[[], Program]]]:
    def gradient(solve: Callable[..., Any], *shapes: tuple[int, ...]) -> Callable[[], Program]:
        total = jax.value_and_grad(lambda x, atoms: solve(x, atoms, return_info=True)[0].sum())
        return lambda: call(total, *map(jnp.ones, shapes))

    yield "lasso", gradient(functools.partial(sn.unsup.lasso, lam=0.1), (4096, 144), (256, 144))
    yield "omp", gradient(functools.partial(sn.unsup.omp, k=8), (4096, 144), (256, 144))
    yield "conv_lasso", gradient(functools.partial(sn.unsup.conv_lasso, lam=0.1), (8, 64, 64, 1), (9, 9, 1, 16))


@functools.cache
def as_fit_builds(model: str, width: int, batch: int, precision: str | None = None) -> Any:
    """The untrained pipeline, its training, and the shapes of a batch."""
    rng = np.random.default_rng(0)
    options: dict[str, Any] = {"model": model, "atoms": FEW_UNITS, "batch_size": batch}
    if RECIPES[model].slides:
        data, options["samples"] = rng.uniform(size=(12, width, width)), 200
    else:
        data, options["rows"] = rng.normal(size=(200, width)), True
    options |= {"k": 32} if "topk" in model else {}
    options |= {"precision": precision} if precision else {}
    inputs = open_inputs({"data": data}, options, None)
    recipe, settings = choose(options, inputs.training)
    dataset = inputs.training.dataset(settings, None)
    pipeline = recipe.pipeline(settings, dataset)
    return pipeline, recipe.training(settings, pipeline, dataset), np.zeros((batch, dataset.features), np.float32)


def model_step(model: str, width: int, units: int, batch: int, count: int = 1, precision: str | None = None) -> Program:
    pipeline, (loss, _, optimizer), x = as_fit_builds(model, width, batch, precision)
    if model == "dictionary":  # Its learner runs on the host, and the step only takes the atoms from it.
        shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(), (units, width)]]
        return Program(steps_of(loss, pipeline, optimizer, shapes, count, units))
    program = Program(steps_of(loss, pipeline, optimizer, [x], count, units), bfloat16=precision and (units, width))
    if "topk" in model:
        program = program._replace(scores=batch * units // count, decoded=(batch, width))
    if count > 1:  # The run also keeps its first model, and the copy that its last checkpoint was made from.
        program = program._replace(whole=min(batch, width) * units, beside=2 * 2 * 4 * width * units // count)
    return program


def models() -> Iterator[tuple[str, Callable[[], Program]]]:
    sizes = {"dictionary": (256, 1024, 512), "psd": (256, 1024, 512), "conv-psd": (64, 64, 16)}
    for model in RECIPES:
        width, units, batch = sizes.get(model, (768, 24576, 4096))
        yield f"{model}, {units:,} units", functools.partial(model_step, model, width, units, batch)
    yield "topk, 256 units", functools.partial(model_step, "topk", 144, 256, 512)
    for model in ("topk", "relu"):
        yield f"{model}, 24,576 units, bf16", functools.partial(model_step, model, 768, 24576, 4096, precision="bf16")


def shards() -> Iterator[tuple[str, Callable[[], Program]]]:
    row, width = DeviceRow(cards(CARDS), True), 4096

    def start() -> Program:
        x, noise = (jax.ShapeDtypeStruct((rows, width), np.float32) for rows in (width, MILLION))
        x, picks = x.update(sharding=row.replicated), jax.ShapeDtypeStruct((2, MILLION), np.int32)
        arguments = x, x, picks.update(sharding=row.replicated), {width: described(noise, row)}, x
        lowered = row.maker(autoencoder_recipes._from_samples, *arguments).lower(*arguments)
        return Program(lowered, whole=width * MILLION)

    def figures(model: str) -> Program:
        pipeline = described(as_fit_builds(model, width, 4096, None)[0], row, MILLION)
        x = jax.ShapeDtypeStruct((rows_at_once(MILLION), width), np.float32)
        both = jax.jit(lambda p, x: (RECIPES[model].outcome(p, x), encoding._codes_and_output(p, x, None, exact=False)))
        return Program(both.lower(pipeline, x), whole=width * MILLION)

    yield "the first weights", start
    for model in ("topk", "batch-topk"):
        yield f"{model}: a step", functools.partial(model_step, model, width, MILLION, 4096, CARDS)
        yield f"{model}: the final figures", functools.partial(figures, model)


def shapes_made_by(operation: str, text: str) -> list[tuple[int, ...]]:
    """The shape of the first result of each instruction whose rest matches a pattern."""
    found = re.findall(rf"^ *(?:ROOT )?%\S+ = \(*\w+\[([\d,]*)\].*?{operation}", text, re.MULTILINE)
    return [tuple(int(length) for length in shape.split(",") if length) for shape in found]


def judge(program: Program) -> tuple[list[str], list[str]]:
    """The cells of a program's row, and the promises that it breaks."""
    compiled = program.lowered.compile()
    text, memory = compiled.as_text(), compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes + program.beside
    total = kept + memory.temp_size_in_bytes
    sorts = shapes_made_by(r'(?: sort\(|custom_call_target="[^"]*(?:[sS]ort|[tT]op[kK]))', text)
    share = sum(map(math.prod, sorts)) / program.scores if program.scores else 0
    scatters = shapes_made_by(r" scatter\(", text)
    calls = len(re.findall(r'custom_call_target="[^"]*(?:callback|python)| (?:infeed|outfeed|send|recv)\(', text))
    waits = len(re.findall(r" conditional\(| while\((?!.*known_trip_count)", text))
    largest = max(map(math.prod, shapes_made_by("", text)))
    weight = program.bfloat16 and "|".join(",".join(map(str, s)) for s in (program.bfloat16, program.bfloat16[::-1]))
    faults = {
        "it calls the host": calls,
        "it sorts over a fifth of its scores": share > 0.2,
        "it decodes by a scatter": program.decoded in scatters,
        "it does not fit": total > CARD_BYTES,
        "a card holds a whole weight, or a batch's whole scores": program.whole and largest >= program.whole,
        "the encoder's product is not in bfloat16": weight and not re.search(rf"bf16\[({weight})\]", text),
    }
    sizes = [f"{size / 1e9:.2f}" for size in (total, memory.temp_size_in_bytes)]
    counts = [len(sorts), f"{share:.1%}" if program.scores else "", len(scatters), calls, waits]
    return [*sizes, *map(str, counts)], [fault for fault, is_found in faults.items() if is_found]


PARTS = {"founding": founding_cases, "solvers": solvers, "models": models, "shards": shards}
TITLES = {
    "founding": "The founding cases",
    "solvers": "The solvers with `return_info`, and their gradients",
    "models": "Each model's step. The autoencoders have a width of 768, a batch of 4,096 and k = 32",
    "shards": f"{MILLION:,} units of width 4,096 with a batch of 4,096, for each of {CARDS} cards",
}
COLUMNS = ["Program", "GB", "Temporary GB", "Sorts", "Scores sorted", "Scatters", "Host calls", "Branches"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_compile", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(PARTS)}, or words of a program's name")
    only = parser.parse_args().only
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    jax.config.update("jax_platforms", "cpu")
    print(f"Compiled for an H100 by JAX {jax.__version__}, and not run.")
    print("Branches are conditionals and loops of unknown length, at which a card waits for the host's next launch.")
    broken, count = [], 0
    for part, programs in PARTS.items():
        chosen = [(name, build) for name, build in programs() if not only or part in only or any(map(name.count, only))]
        if chosen:
            print(f"\n{TITLES[part]}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for name, build in chosen:
            try:
                cells, faults = judge(build())
            except RuntimeError as error:  # JAX asks for a real card to attach a callback to.
                if "emit_python_callback" not in "".join(traceback.format_exception(error)):
                    raise
                cells, faults = ["not compiled"], ["it calls the host"]
            print(f"| {' | '.join([name, *cells])} |", flush=True)
            broken += [f"{name}: {fault}." for fault in faults]
        count += len(chosen)
    if broken or not count:
        sys.exit("\n".join(broken) or f"No program is named by {' '.join(only)}.")


if __name__ == "__main__":
    main()
