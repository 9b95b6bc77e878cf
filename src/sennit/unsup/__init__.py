"""Sparse coding, autoencoders, predictive sparse decomposition, k-means and whitening."""

from sennit.unsup.autoencoders import AutoEncoder, SparseAutoEncoder
from sennit.unsup.backtracking import ConvergenceWarning, FistaResult, fista
from sennit.unsup.clustering import KMeans, kmeans, topographic_kmeans
from sennit.unsup.coding import ConvDictionary, Dictionary, SparseCoder
from sennit.unsup.contrast import LocalContrastNorm, PatchNorm
from sennit.unsup.lista import LISTA
from sennit.unsup.online import learn_dictionary
from sennit.unsup.patches import grid_patches, sample_patches
from sennit.unsup.pipeline import Pipeline
from sennit.unsup.problem import SolverInfo
from sennit.unsup.psd import PSD, ConvPSD, LinearPSD
from sennit.unsup.solvers import conv_lasso, lasso
from sennit.unsup.stacking import train_stack
from sennit.unsup.whitening import PCA, Standardize, Whitening, pca, pca_whitening, standardization, zca_whitening

__all__ = [
    "LISTA",
    "PCA",
    "PSD",
    "AutoEncoder",
    "ConvDictionary",
    "ConvPSD",
    "ConvergenceWarning",
    "Dictionary",
    "FistaResult",
    "KMeans",
    "LinearPSD",
    "LocalContrastNorm",
    "PatchNorm",
    "Pipeline",
    "SolverInfo",
    "SparseAutoEncoder",
    "SparseCoder",
    "Standardize",
    "Whitening",
    "conv_lasso",
    "fista",
    "grid_patches",
    "kmeans",
    "lasso",
    "learn_dictionary",
    "pca",
    "pca_whitening",
    "sample_patches",
    "standardization",
    "topographic_kmeans",
    "train_stack",
    "zca_whitening",
]
