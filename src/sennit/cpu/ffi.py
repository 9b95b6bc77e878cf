"""Routines that LLVM compiles for this processor, and that XLA calls through its foreign function interface."""

import functools
import hashlib
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from sennit.cpu.llvm_text import Code
from sennit.cpu.loop_plans import Registers
from sennit.cpu.switch import assumption, require

# XLA never forgets a routine, so this many bytes of them is all that a process may make: some thousands of shapes.
_MOST_BYTES = 128 << 20
_PAGES_FOR_EACH = 3 * 4096

# The version that `handler.ll` claims, and the leading fields of the structures that it reads and writes. A pointer is
# `*name`, `*` alone is one whose meaning does not matter, and `$` says that no field may follow.
_VERSION = 0, 3
_HEAD = "size_t struct_size, *extension_start"
_STRUCTURES = {
    "Api_Version": f"{_HEAD}, int major_version, int minor_version$",
    "Metadata": "size_t struct_size, Api_Version api_version, Handler_Traits traits",
    "Metadata_Extension": "(Extension_Base|InternalExtension) extension_base, *metadata",
    "(?:Extension_Base|InternalExtension)": "size_t struct_size, (Internal)?Extension_Type type, *next$",
    "Buffer": f"{_HEAD}, DataType dtype, *data",
    "Args": f"{_HEAD}, int64_t size, *types, *args$",
    "Rets": f"{_HEAD}, int64_t size, *types, *rets",
    "CallFrame": f"{_HEAD}, *api, *ctx, ExecutionStage stage, Args args, Rets rets",
    "Api": f"{_HEAD}, Api_Version api_version, *, *, *, *Error_Destroy, {'*, ' * 8}*ThreadPool_Schedule",
    "ThreadPool_Schedule_Args": f"{_HEAD}, *ctx, *task, *data$",
    "Error_Destroy_Args": f"{_HEAD}, *error$",
}

TASK = "@task(i64 %number, ptr %inputs, ptr %outputs)"

_HANDLER = Path(__file__).with_name("handler.ll")
_lock = threading.Lock()


@functools.cache
def registers(dtype: np.dtype) -> Registers | None:
    """This processor's registers; None if the code has not been tried on its kind."""
    from llvmlite import binding  # It takes a while to load.

    features = binding.get_host_cpu_features()
    if os.name != "posix" or not (features.get("avx2") and features.get("fma")):
        return None
    if features.get("avx512vl"):
        return Registers(32, 64 // dtype.itemsize)
    return Registers(16, 32 // dtype.itemsize)


def is_available() -> bool:
    """Whether routines can run on this processor and this XLA."""
    return _routines_work() and registers(np.dtype(np.float32)) is not None


def compile_routine(code: Code, tasks: int, threads: int) -> str | None:
    """The name of a routine that runs `code` once for each `%number` below `tasks`. None if there is no room for it.

    The code reads `%first` and `%second`, writes `%result`, and may use `%scratch`.
    """
    lists = {"first": ("inputs", 0), "second": ("inputs", 1), "result": ("outputs", 0), "scratch": ("outputs", 1)}
    lookups = [f"%{name} = {buffer(*place)}" for name, place in lists.items()]
    return compile_tasks(code.function(TASK, before=lookups), tasks, threads)


def buffer(side: str, number: int) -> str:
    """For a `TASK`: the address of one of its "inputs" or "outputs"."""
    return f"call ptr @sennit_data(ptr %{side}, i64 {number})"


def compile_tasks(functions: str, tasks: int, threads: int) -> str | None:
    """`compile_routine` for any number of buffers. One of these functions has the signature `TASK`."""
    text = f"""
        declare ptr @sennit_run(ptr, ptr, i64, i64)
        declare ptr @sennit_data(ptr, i64)
        {functions}
        define ptr @NAME(ptr %frame) {{
          %error = call ptr @sennit_run(ptr %frame, ptr @task, i64 {tasks}, i64 {threads})
          ret ptr %error
        }}"""
    # A program from JAX's persistent cache finds the code again by this name.
    name = f"sennit_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
    with _lock:
        library = _library()
        if name not in library.names:
            if library.size > _MOST_BYTES:
                return None
            library.add(name, text.replace("@NAME", f"@{name}"))
    return name


def call_routine(name: str, first: Array, second: Array, like: jax.ShapeDtypeStruct, scratch: int) -> Array:
    """The result of a routine that needs `scratch` values to work in."""
    return jax.ffi.ffi_call(name, (like, jax.ShapeDtypeStruct((scratch,), like.dtype)))(first, second)[0]


def unwritten(buffers: Sequence[Array | jax.ShapeDtypeStruct], after: Sequence[Array]) -> list[Array]:
    """Arrays like `buffers`, which XLA takes to be computed from `after`. They hold whatever was in their memory."""
    if not buffers:
        return []
    types = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in buffers]
    return list(jax.ffi.ffi_call("sennit_nothing", types)(*after))


class _Library:
    """All routines share one engine, which is given only their machine code. An engine for each would cost 1 MB."""

    def __init__(self) -> None:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        self.names: set[str] = set()
        self.size = 0
        self._llvm: Any = binding
        self._machine = target.create_target_machine(*processor, jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self._machine)
        self.add("sennit_nothing", _HANDLER.read_text("utf-8"))

    def add(self, name: str, text: str) -> None:
        """The text is already as it should run, so it needs none of LLVM's optimising passes."""
        with self._llvm.create_context() as context, self._llvm.parse_assembly(text, context) as module:
            module.verify()
            machine_code = self._machine.emit_object(module)
        self._engine.add_object_file(self._llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        address = self._engine.get_function_address(name)
        require(address, f"LLVM did not compile {name}")
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
        self.names.add(name)
        self.size += 2 * len(machine_code) + _PAGES_FOR_EACH


_library = functools.cache(_Library)


@assumption("XLA's foreign function interface, or llvmlite,")
def _routines_work() -> None:
    if registers(np.dtype(np.float32)) is None:
        return
    _check_header((Path(jax.ffi.include_dir()) / "xla" / "ffi" / "api" / "c_api.h").read_text("utf-8"))
    # Until the back end has started, JAX only queues a routine, and XLA's refusal of it would stop that start.
    cpu = jax.local_devices(backend="cpu")[0]
    name = compile_routine(_trial_code(), tasks=2, threads=2)
    assert name is not None
    values = jax.device_put(np.arange(6, dtype=np.float32), cpu)
    result = jax.jit(lambda x: call_routine(name, x, x, jax.ShapeDtypeStruct((6,), np.float32), 6))(values)
    require(result.tolist() == [0, 2, 6, 12, 20, 30], "a trial routine gave a wrong result")


def _trial_code() -> Code:
    """Each task sets three values to x² + x, by way of every intrinsic that routines use."""
    code = Code(np.dtype(np.float32), lanes=4)
    first, result, scratch = (code.moved(array, 3, "%number") for array in ("%first", "%result", "%scratch"))
    code.clear(scratch, 3)
    code.store_sum(scratch, code.broadcast(first), adds=True)
    code.copy(scratch, first, 3)
    x = code.load(scratch, 3)
    code.store(result, code.multiply_add(x, x, x), 3)
    return code


def _check_header(header: str) -> None:
    """Compare the header that jaxlib ships with what `handler.ll` assumes, before any of that code runs."""
    header = re.sub(r"//.*", "", header)
    header = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", header).replace("XLA_FFI_", "")
    major, minor = map(int, re.findall(r"#define API_M(?:AJ|IN)OR (\d+)", header))
    require(major == _VERSION[0] and minor >= _VERSION[1], f"its version is {major}.{minor}")
    require(re.search(r"\bExtension_Metadata = 1,", header), "metadata is asked for in another way")
    require(re.search(r"typedef uint32_t Handler_Traits;", header), "Handler_Traits has another type")
    for name, fields in _STRUCTURES.items():
        body = re.search(rf"struct {name} {{(.*?)}}", header, re.DOTALL)
        declared = [re.sub(r".*\* ?", "*", " ".join(field.split())) for field in body[1].split(";")] if body else []
        pattern = fields.replace("*,", r"*\w+,").replace("*", r"\*")
        require(re.match(rf"{pattern}\b", ", ".join(filter(None, declared))), f"XLA_FFI_{name} has other fields")
