"""Compiling a task for this processor, and making it known to XLA."""

import functools
import hashlib
import os
import threading
from importlib import resources

import jax
import numpy as np
from llvmlite import binding

from sennit.layers.native.code import Code
from sennit.layers.native.tiling import Registers

TASK = "@task(i64 %number, ptr %first, ptr %second, ptr %result, ptr %scratch)"
"""The signature by which `handler.ll` calls the code."""

_engines: dict[str, binding.ExecutionEngine] = {}
_lock = threading.Lock()


@functools.cache
def registers(dtype: np.dtype) -> Registers | None:
    """This processor's registers; None if the code has not been tried on its kind."""
    features = binding.get_host_cpu_features()
    if os.name != "posix" or not (features.get("avx2") and features.get("fma")):
        return None
    if features.get("avx512vl"):
        return Registers(32, 64 // dtype.itemsize)
    return Registers(16, 32 // dtype.itemsize)


def register(code: Code, tasks: int, threads: int) -> str:
    """The name by which `jax.ffi.ffi_call` runs the code once for each `%number` below `tasks`."""
    counts = f"@tasks = internal constant i64 {tasks}\n@threads = internal constant i64 {threads}"
    text = "\n".join([(resources.files(__package__) / "handler.ll").read_text("utf-8"), counts, code.function(TASK)])
    # A program from JAX's persistent cache finds the code again by this name.
    name = f"sennit_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
    with _lock:
        if name not in _engines:
            engine = _compiled(text)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(engine.get_function_address("handler")), platform="cpu")
            _engines[name] = engine
    return name


@functools.cache
def doing_nothing() -> str:
    """The name of code that leaves its outputs as it finds them. Like all the code, it needs two inputs and outputs."""
    return register(Code(np.dtype(np.float32)), tasks=0, threads=1)


def _compiled(text: str) -> binding.ExecutionEngine:
    """The code is already as it should run, so it needs none of LLVM's optimising passes."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), features, jit=True)
    module = binding.parse_assembly(text)
    module.verify()
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
