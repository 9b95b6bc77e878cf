"""Quicker matrix products for a host."""

import contextlib
import functools
from typing import Any


def in_bfloat16(torch: Any, model: Any) -> contextlib.AbstractContextManager[Any]:
    """Products in bfloat16, if the model's device has them. Rows then differ by about half a percent."""
    device = model.device.type
    has_them = torch.cuda.is_bf16_supported(False) if device == "cuda" else device == "cpu" and _has("avx512bf16")
    if model.dtype != torch.float32 or not has_them:
        return contextlib.nullcontext()
    return torch.autocast(device, torch.bfloat16, cache_enabled=False)  # type: ignore[no-any-return]


def through_onednn(torch: Any, model: Any) -> contextlib.AbstractContextManager[Any]:
    """The same float32 products. PyTorch's usual library leaves out AVX-512 on AMD's processors."""
    is_amd_with_avx512 = _has("avx512f") and _has("sse4a")
    applies = model.device.type == "cpu" and model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (applies and is_amd_with_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return contextlib.nullcontext()

    class Rerouted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            is_plain = not options and len(arguments) == 3 and function in (torch.addmm, torch.nn.functional.linear)
            if is_plain and all(each is None or (each.dtype == torch.float32 and each.numel()) for each in arguments):
                x, weight, bias = arguments
                if function is torch.addmm:  # As GPT-2 calls it.
                    bias, x, weight = x, weight, bias.t()
                if x.ndim > 1 and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
                    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
            return function(*arguments, **(options or {}))

    return Rerouted()  # type: ignore[no-any-return]


@functools.cache
def _has(feature: str) -> bool:
    from llvmlite import binding  # It takes a while to load.

    return bool(binding.get_host_cpu_features().get(feature))
