"""Neural networks on JAX in which a tie between weights is part of the model's structure."""

from sennit import losses
from sennit.core.errors import TieError
from sennit.core.groups import Adopt, Group
from sennit.core.maps import clone, fmap, fmap_with_path, params, ties
from sennit.core.module import Module
from sennit.core.param import Param, State
from sennit.core.placement import bf16, cpu, f16, f32, f64, gpu, to
from sennit.core.random import seed
from sennit.core.stateful import apply, testmode, trainmode
from sennit.core.summary import summary
from sennit.core.surgery import freeze, replace, thaw, tie, untie
from sennit.layers.branches import Split
from sennit.layers.chain import Chain, MoveTo
from sennit.layers.dense import Dense

__all__ = [
    "Adopt",
    "Chain",
    "Dense",
    "Group",
    "Module",
    "MoveTo",
    "Param",
    "Split",
    "State",
    "TieError",
    "apply",
    "bf16",
    "clone",
    "cpu",
    "f16",
    "f32",
    "f64",
    "fmap",
    "fmap_with_path",
    "freeze",
    "gpu",
    "losses",
    "params",
    "replace",
    "seed",
    "summary",
    "testmode",
    "thaw",
    "tie",
    "ties",
    "to",
    "trainmode",
    "untie",
]
