"""The names in pickles of format version 1, which say where each class and function lived at the time.

`pickle.load` imports such a module and takes the name from it. So each of these modules that is gone gets an empty
stand-in, and each name that is gone is found on demand. Nothing outside the package is touched.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sennit.core.traversal import Flat
from sennit.files import pickles
from sennit.files.version1 import named_then

_NAMES = {
    "core.cell": "Cell Slot",
    "core.constants": "Constant _named_constant _partial_constant",
    "core.containers": "Kind",
    "core.errors": "TieError",
    "core.flat": "Rebuild destructure",
    "core.groups": "Adopt Group",
    "core.layout": "Branch Layout Site",
    "core.maps": "clone fmap fmap_with_path params ties",
    "core.module": "Module",
    "core.param": "Param State variable",
    "core.placement": "bf16 cpu f16 f32 f64 gpu to",
    "core.random": "seed",
    "core.sparse": "Pattern",
    "core.staging": "jit",
    "core.stateful": "apply testmode trainmode",
    "core.summary": "summary",
    "core.surgery": "freeze replace thaw tie untie",
    "core.traversal": "Flat",
    "core.views": "Step",
    "data.errors": "DataError",
    "data.formats": "register_reader",
    "data.images": "Images",
    "data.opening": "open_data",
    "data.rows": "Rows",
    "data.sources": "ImageSource RowSource",
    "devices.placement": "bf16 cpu f16 f32 f64 gpu to",
    "devices.staging": "jit",
    "files.container": "FormatError",
    "files.models": "load save",
    "files.pytorch.exchange": "from_torch to_torch",
    "io.checkpoints": "Checkpoint",
    "io.container": "FormatError",
    "io.models": "load save",
    "labels": "onecold onehot",
    "layers.activations": "soft_shrink tanh_shrink",
    "layers.attention": "MultiHeadAttention",
    "layers.bilinear": "Bilinear",
    "layers.branches": "Maxout Parallel SkipConnection Split",
    "layers.chain": "Chain MoveTo",
    "layers.conv": "Conv ConvTranspose",
    "layers.dense": "Dense",
    "layers.dropout": "Dropout",
    "layers.embedding": "Embedding",
    "layers.normalisation": "BatchNorm GroupNorm InstanceNorm LayerNorm RMSNorm",
    "layers.ode": "ODE",
    "layers.pooling": "AdaptiveMaxPool AdaptiveMeanPool GlobalMaxPool GlobalMeanPool MaxPool MeanPool",
    "layers.recurrent": "GRU GRUCell LSTM LSTMCell RNN RNNCell",
    "layers.remat": "Remat",
    "layers.reshaping": "PixelShuffle Upsample flatten",
    "layers.scale": "Scale",
    "layers.tables": "full_table one_to_one_table random_table",
    "solve.diagonal": "diag_hessian",
    "solve.hessians": "hessian hvp",
    "solve.minimize": "Minimum minimize",
    "training.batches": "DataLoader",
    "training.callbacks": "Callback Progress _Throttled throttle",
    "training.checkpoints": "Checkpoint",
    "training.curvature": "Curvature diag_hessian",
    "training.evaluation": "Evaluation evaluate",
    "training.gradients": "gradient value_and_gradient",
    "training.loop": "train",
    "training.optimizers": "trainable_only LookaheadState",
    "training.progress": "Progress",
    "training.solve": "Minimum hessian hvp minimize",
    "training.stopping": "EarlyStopping _Default",
    "training.trainables": "trainable_only",
    "training.trainer": "NonFiniteError Trainer",
    "unsup.autoencoders": "AutoEncoder SparseAutoEncoder",
    "unsup.backtracking": "FistaResult fista",
    "unsup.clustering": "KMeans kmeans topographic_kmeans",
    "unsup.coding": "ConvDictionary Dictionary SparseCoder",
    "unsup.contrast": "LocalContrastNorm PatchNorm",
    "unsup.convergence": "ConvergenceWarning",
    "unsup.estimators": "DictionaryEstimator PSDEstimator SparseAutoEncoderEstimator",
    "unsup.lista": "LISTA",
    "unsup.models.clustering": "kmeans topographic_kmeans",
    "unsup.models.exchange": "load_sae save_sae",
    "unsup.models.online": "learn_dictionary",
    "unsup.models.passes": "Pass",
    "unsup.models.sparse_codes": "SparseCodes",
    "unsup.models.stacking": "train_stack",
    "unsup.models.usual_autoencoder": "sparse_autoencoder",
    "unsup.online": "learn_dictionary",
    "unsup.patches": "grid_patches sample_patches",
    "unsup.pipeline": "Pipeline Preprocessor",
    "unsup.preprocessing.components": "pca",
    "unsup.preprocessing.patches": "assemble_patches grid_patches sample_patches",
    "unsup.preprocessing.whitening": "pca_whitening standardization zca_whitening",
    "unsup.problem": "SolverInfo",
    "unsup.psd": "ConvPSD LinearPSD PSD",
    "unsup.restoration.denoising": "denoise",
    "unsup.restoration.inpainting": "inpaint",
    "unsup.restoration.noise": "estimate_noise",
    "unsup.solvers": "conv_lasso lasso",
    "unsup.solvers.backtracking": "FistaResult fista",
    "unsup.solvers.convergence": "ConvergenceWarning",
    "unsup.solvers.lassos": "conv_lasso lasso",
    "unsup.solvers.operators": "ConvOperator DenseOperator Operator",
    "unsup.solvers.penalties": "L1 Penalty",
    "unsup.solvers.problem": "SolverInfo",
    "unsup.solvers.pursuit": "omp",
    "unsup.stacking": "train_stack",
    "unsup.whitening": "Inverse PCA Standardize Whitening pca pca_whitening standardization zca_whitening",
}
_RENAMED = {"_Default": str, "_named_constant": pickles.named_constant, "_partial_constant": pickles.partial_constant}


def _today(name: str) -> Any:
    """A class or a function by its name alone, wherever it lives now."""
    if name in _RENAMED:
        return _RENAMED[name]
    modules = [module for path, module in list(sys.modules.items()) if path.partition(".")[0] == "sennit"]
    for module in modules:
        if name in vars(module).get("__all__", ()):
            return getattr(module, name)
    for module in modules:
        if getattr(vars(module).get(name), "__module__", None) == module.__name__:
            return vars(module)[name]
    return named_then(f"sennit.{name}")


def _module(path: str) -> ModuleType:
    parent = sys.modules.get(path.rpartition(".")[0])
    if path not in sys.modules and not (hasattr(parent, "__path__") and importlib.util.find_spec(path)):
        sys.modules[path] = ModuleType(path, "A module of an earlier release, which only its pickles use.")
    return importlib.import_module(path)


def _find(path: str, names: set[str], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    return _today(name)


class _Build:
    """The first release pickled a model as `Flat.build(flat)`. Only such a pickle takes the method from the class."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, flat: Flat | None, cls: type) -> Callable[..., Any]:
        return self._method.__get__(flat) if flat else lambda flat: pickles.restored_model(1, *flat)


def install() -> None:
    """Make the names in old pickles resolve."""
    for place, words in _NAMES.items():
        module = _module(f"sennit.{place}")
        if missing := set(words.split()) - vars(module).keys():
            vars(module)["__getattr__"] = functools.partial(_find, module.__name__, missing)
    Flat.build = _Build(Flat.build)  # type: ignore[method-assign, assignment]
