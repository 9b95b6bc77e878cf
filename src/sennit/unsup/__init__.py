"""Sparse coding, autoencoders, predictive sparse decomposition, k-means and whitening."""

import importlib
from typing import TYPE_CHECKING, Any

from sennit.restoration.denoising import denoise
from sennit.restoration.inpainting import inpaint
from sennit.restoration.noise import estimate_noise
from sennit.unsup.coding.clustering import KMeans, kmeans, topographic_kmeans
from sennit.unsup.coding.coding import ConvDictionary, Dictionary, OMPCoder, SparseCoder
from sennit.unsup.coding.lista import LISTA
from sennit.unsup.coding.online import learn_dictionary
from sennit.unsup.coding.psd import PSD, ConvPSD, LinearPSD
from sennit.unsup.coding.stacking import train_stack
from sennit.unsup.fit.code_files import decode_file, encode_file
from sennit.unsup.fit.fitting import Run, fit
from sennit.unsup.fit.pipeline import Pipeline, TranscoderPipeline
from sennit.unsup.fit.preprocessor import Preprocessor
from sennit.unsup.fit.runs import FitError
from sennit.unsup.preprocessing.affine import Standardize, Whitening
from sennit.unsup.preprocessing.components import PCA, pca
from sennit.unsup.preprocessing.contrast import LocalContrastNorm, PatchNorm
from sennit.unsup.preprocessing.imputation import impute
from sennit.unsup.preprocessing.patches import assemble_patches, grid_patches, sample_patches
from sennit.unsup.preprocessing.table_filling import fill_file
from sennit.unsup.preprocessing.whitening import pca_whitening, standardization, zca_whitening
from sennit.unsup.sae import sparsifiers
from sennit.unsup.sae.autoencoders import AutoEncoder, SparseAutoEncoder, sparse_autoencoder
from sennit.unsup.sae.calibration import calibrated
from sennit.unsup.sae.exchange.conversion import load_sae, save_sae
from sennit.unsup.sae.passes import Pass
from sennit.unsup.sae.sparse_codes import Scores, SparseCodes
from sennit.unsup.sae.sparsifiers import *  # noqa: F403
from sennit.unsup.sae.terms import DeadUnits, Nested
from sennit.unsup.solvers.backtracking import FistaResult, fista
from sennit.unsup.solvers.convergence import ConvergenceWarning
from sennit.unsup.solvers.lassos import conv_lasso, lasso
from sennit.unsup.solvers.omp import OMPInfo, omp
from sennit.unsup.solvers.operators import ConvOperator, DenseOperator, Operator
from sennit.unsup.solvers.penalties import L1, GroupL1, Penalty, WeightedL1
from sennit.unsup.solvers.problem import SolverInfo

if TYPE_CHECKING:
    from sennit.restoration.files import denoise_files, inpaint_file
    from sennit.unsup.fit.estimators import DictionaryEstimator, PSDEstimator, SparseAutoEncoderEstimator

__all__ = [
    "L1",
    "LISTA",
    "PCA",
    "PSD",
    "AutoEncoder",
    "ConvDictionary",
    "ConvOperator",
    "ConvPSD",
    "ConvergenceWarning",
    "DeadUnits",
    "DenseOperator",
    "Dictionary",
    "DictionaryEstimator",
    "FistaResult",
    "FitError",
    "GroupL1",
    "KMeans",
    "LinearPSD",
    "LocalContrastNorm",
    "Nested",
    "OMPCoder",
    "OMPInfo",
    "Operator",
    "PSDEstimator",
    "Pass",
    "PatchNorm",
    "Penalty",
    "Pipeline",
    "Preprocessor",
    "Run",
    "Scores",
    "SolverInfo",
    "SparseAutoEncoder",
    "SparseAutoEncoderEstimator",
    "SparseCoder",
    "SparseCodes",
    "Standardize",
    "TranscoderPipeline",
    "WeightedL1",
    "Whitening",
    "assemble_patches",
    "calibrated",
    "conv_lasso",
    "decode_file",
    "denoise",
    "denoise_files",
    "encode_file",
    "estimate_noise",
    "fill_file",
    "fista",
    "fit",
    "grid_patches",
    "impute",
    "inpaint",
    "inpaint_file",
    "kmeans",
    "lasso",
    "learn_dictionary",
    "load_sae",
    "omp",
    "pca",
    "pca_whitening",
    "sample_patches",
    "save_sae",
    "sparse_autoencoder",
    "standardization",
    "topographic_kmeans",
    "train_stack",
    "zca_whitening",
]
__all__ += sparsifiers.__all__


def __dir__() -> list[str]:
    return [*globals().keys() | __all__]


def __getattr__(name: str) -> Any:
    # Scikit-learn and the image decoders are slow to import, so the names that need them are not bound above.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "sennit.unsup.fit.estimators" if name.endswith("Estimator") else "sennit.restoration.files"
    return getattr(importlib.import_module(home), name)
