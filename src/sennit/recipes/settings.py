"""The settings of a training run: what the user gave, what an earlier run used, and the defaults."""

import json
import math
from pathlib import Path
from typing import Any

from sennit.cli.runs import SETTINGS
from sennit.recipes.kinds import RECIPES

_IMAGES_ONLY = ("patch", "color", "samples", "kernel")


def resolve(given: dict[str, Any], out: Path, resume: bool) -> dict[str, Any]:
    """Fill in what the user left out, from the run in `out` if it is to be resumed."""
    given = {name: value for name, value in given.items() if value is not None}
    if not (resume and (out / SETTINGS).exists()):
        return given
    try:
        earlier = dict(json.loads((out / SETTINGS).read_text()))
        for name, default in {"data": [], "seed": 0, **RECIPES[earlier["model"]]._asdict()}.items():
            if not isinstance(earlier.get(name, default), type(default)):
                raise TypeError(f"{name} is not of type {type(default).__name__}")
        if not all(isinstance(path, str) for path in earlier.get("data", [])):
            raise TypeError("data is not a list of paths")
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{out / SETTINGS} is damaged ({error!r}). Remove it and give the options again.") from None
    for name, value in given.items():
        # The data may have moved, and the checkpoint checks its contents.
        if name not in ("steps", "data") and earlier.get(name) != value:
            was = f"with {_flag(name)} {earlier[name]}, not {value}" if name in earlier else f"without {_flag(name)}"
            raise ValueError(f"Cannot resume {out}: it was run {was}.")
    return earlier | given


def with_defaults(given: dict[str, Any], is_images: bool) -> dict[str, Any]:
    kind = given.get("model", "tied")
    settings = {"model": kind, "data": [], "seed": 0, "whiten": is_images, **RECIPES[kind]._asdict(), **given}
    if is_images:
        settings = {"color": False, "samples": 50_000, **settings}
    else:
        del settings["patch"]
        if misplaced := [_flag(name) for name in _IMAGES_ONLY if given.get(name)] + ["--model conv-psd"] * (
            kind == "conv-psd"
        ):
            raise ValueError(f"{misplaced[0]} is for images, but {given['data'][0]} is a matrix.")
    for name, owner in {"k": "topk", "kernel": "conv-psd"}.items():
        if name in given and kind != owner:
            raise ValueError(f"{_flag(name)} is for --model {owner}, not {kind}.")
    if kind == "topk" and settings.setdefault("k", math.ceil(settings["atoms"] / 16)) > settings["atoms"]:
        raise ValueError(f"--k is {settings['k']}, but there are only {settings['atoms']} atoms.")
    if kind == "conv-psd" and settings.setdefault("kernel", min(9, settings["patch"] // 2 + 1)) > settings["patch"]:
        raise ValueError(f"--kernel is {settings['kernel']}, larger than the patch of {settings['patch']}.")
    if not 0 <= settings["lam"] < math.inf or (settings["lam"] == 0 and kind not in ("tied", "topk")):
        raise ValueError(f"--lam must be a positive number for --model {kind}, got {settings['lam']}.")
    if not 0 < settings["rate"] < math.inf:
        raise ValueError(f"--rate must be a positive number, got {settings['rate']}.")
    return settings


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
