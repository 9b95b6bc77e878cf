"""Neural networks on JAX in which a tie between weights is part of the model's structure."""

from sennit import data, interpret, losses, unsup  # noqa: F401
from sennit.core.errors import TieError
from sennit.core.flat import Rebuild, destructure
from sennit.core.groups import Adopt, Group
from sennit.core.maps import clone, fmap, fmap_with_path, params, ties
from sennit.core.module import Module
from sennit.core.param import Param, State
from sennit.core.random import seed
from sennit.core.stateful import apply, testmode, trainmode
from sennit.core.summary import summary
from sennit.core.surgery import freeze, replace, thaw, tie, untie
from sennit.devices.placement import bf16, cpu, f16, f32, f64, gpu, to  # `cpu` hides the folder of that name.
from sennit.devices.staging import jit
from sennit.files import old_pickles, pickles
from sennit.files.container import FormatError
from sennit.files.models import load, save
from sennit.files.pickles import _unpickle  # noqa: F401
from sennit.files.pytorch.conversion import from_torch, to_torch
from sennit.labels import onecold, onehot
from sennit.layers.activations import soft_shrink, tanh_shrink
from sennit.layers.attention import MultiHeadAttention
from sennit.layers.bilinear import Bilinear
from sennit.layers.branches import Maxout, Parallel, SkipConnection, Split
from sennit.layers.cells import GRUCell, LSTMCell, RNNCell
from sennit.layers.chain import Chain, MoveTo, Remat
from sennit.layers.connection_tables import full_table, one_to_one_table, random_table
from sennit.layers.conv import Conv, ConvTranspose
from sennit.layers.dense import Dense
from sennit.layers.dropout import Dropout
from sennit.layers.embedding import Embedding
from sennit.layers.normalisation import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from sennit.layers.ode import ODE
from sennit.layers.pooling import AdaptiveMaxPool, AdaptiveMeanPool, GlobalMaxPool, GlobalMeanPool, MaxPool, MeanPool
from sennit.layers.recurrent import GRU, LSTM, RNN
from sennit.layers.reshaping import PixelShuffle, Upsample, flatten
from sennit.layers.scale import Scale
from sennit.solve.diagonal import diag_hessian
from sennit.solve.hessians import hessian, hvp
from sennit.solve.minimize import Minimum, minimize
from sennit.training.batches import DataLoader
from sennit.training.callbacks import Callback, throttle
from sennit.training.checkpoints import Checkpoint
from sennit.training.curvature import Curvature
from sennit.training.evaluation import Evaluation, evaluate
from sennit.training.gradients import gradient, value_and_gradient
from sennit.training.loop import train
from sennit.training.optimizers import trainable_only
from sennit.training.progress import Progress
from sennit.training.stopping import EarlyStopping
from sennit.training.trainer import NonFiniteError, Trainer

__all__ = [
    "GRU",
    "LSTM",
    "ODE",
    "RNN",
    "AdaptiveMaxPool",
    "AdaptiveMeanPool",
    "Adopt",
    "BatchNorm",
    "Bilinear",
    "Callback",
    "Chain",
    "Checkpoint",
    "Conv",
    "ConvTranspose",
    "Curvature",
    "DataLoader",
    "Dense",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Evaluation",
    "FormatError",
    "GRUCell",
    "GlobalMaxPool",
    "GlobalMeanPool",
    "Group",
    "GroupNorm",
    "InstanceNorm",
    "LSTMCell",
    "LayerNorm",
    "MaxPool",
    "Maxout",
    "MeanPool",
    "Minimum",
    "Module",
    "MoveTo",
    "MultiHeadAttention",
    "NonFiniteError",
    "Parallel",
    "Param",
    "PixelShuffle",
    "Progress",
    "RMSNorm",
    "RNNCell",
    "Rebuild",
    "Remat",
    "Scale",
    "SkipConnection",
    "Split",
    "State",
    "TieError",
    "Trainer",
    "Upsample",
    "apply",
    "bf16",
    "clone",
    "cpu",
    "destructure",
    "diag_hessian",
    "evaluate",
    "f16",
    "f32",
    "f64",
    "flatten",
    "fmap",
    "fmap_with_path",
    "freeze",
    "from_torch",
    "full_table",
    "gpu",
    "gradient",
    "hessian",
    "hvp",
    "interpret",
    "jit",
    "load",
    "losses",
    "minimize",
    "one_to_one_table",
    "onecold",
    "onehot",
    "params",
    "random_table",
    "replace",
    "save",
    "seed",
    "soft_shrink",
    "summary",
    "tanh_shrink",
    "testmode",
    "thaw",
    "throttle",
    "tie",
    "ties",
    "to",
    "to_torch",
    "train",
    "trainable_only",
    "trainmode",
    "unsup",
    "untie",
    "value_and_gradient",
]

pickles.install()
old_pickles.install()
