"""Online dictionary learning (Mairal, Bach, Ponce and Sapiro, 2010): the quickest way to a dictionary on a CPU."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sennit.core.errors import require_sizes
from sennit.core.param import Param
from sennit.core.types import ArrayInput
from sennit.cpu.threads import require_jax
from sennit.layers.dense import Dense
from sennit.training.batches import DataLoader
from sennit.unsup.coding.atoms import sampled_atoms
from sennit.unsup.coding.coding import OMPCoder, SparseCoder
from sennit.unsup.solvers.arguments import real_array
from sennit.unsup.solvers.lasso_cpu import solve_descent
from sennit.unsup.solvers.lassos import lasso
from sennit.unsup.solvers.omp import require_stopping_rule
from sennit.unsup.solvers.omp_cpu import pursue_on_host
from sennit.unsup.solvers.operators import DenseOperator
from sennit.unsup.solvers.penalties import (
    L1,
    Penalty,
    WeightedL1,
    chosen_penalty,
    for_solver,
    is_nonnegative,
    require_atoms,
)
from sennit.unsup.solvers.problem import Problem

# The statistics of step s count (s / t) to this power at step t, since early codes came from a poor dictionary.
_FORGETTING = 10
# An atom is replaced when it is used less than this share of the average, once it has had this many steps.
_RARE, _PATIENCE = 0.01, 10
# After this share of the steps, a new atom would have no time to settle.
_LAST_REPLACEMENT = 0.8
# Data counts as non-negative, but for noise, if its negative entries hold less than this share of its energy.
_NEGATIVE_SHARE = 0.1
# A small error is met by any atoms that span the data, and leaves no residual to learn from. So with no k, codes may at
# first leave this share of a sample's energy, and less at every step.
_FIRST_SLACK = 0.4
_MAX_ITER = 20
_ROWS_FOR_UNITS = 512
_ARRAYS = ("atoms", "code_products", "data_products", "birth_steps")


def learn_dictionary(
    data: ArrayInput | Iterable[ArrayInput],
    n_code: int,
    lam: float | None = None,
    *,
    penalty: Penalty | None = None,
    k: int | None = None,
    error: float | None = None,
    steps: int = 200,
    batch_size: int = 512,
    nonnegative: bool = False,
    nonnegative_atoms: bool | None = None,
    tol: float = 0.05,
    seed: int = 0,
) -> SparseCoder:
    """Fit unit atoms D that minimise the mean of ½‖x − zD‖² + λ‖z‖₁, or of ½‖x − zD‖² with codes from `omp`.

    Each step codes a batch, then refits every atom to running sums over all batches so far, so it needs no learning
    rate. It runs on the CPU; for another device, checkpoints or filters, give a `SparseCoder` to `train`.

    Args:
        data: The samples, `(samples, features)`, which may be a memory map. Or a stream: an iterable of such
            matrices. A list or a loader is read again until the steps are done, and an iterator only once.
        n_code: The number of atoms.
        lam: λ, for codes from the lasso.
        penalty: A `Penalty` g, for λ g(z) in place of λ‖z‖₁.
        k: In place of `lam`, for codes from `omp`: the most atoms for a sample.
        error: In place of `lam`, for codes from `omp`: the squared residual at which a sample takes no more atoms.
        steps: The number of batches to learn from.
        batch_size: The most samples in a batch. A stream's larger matrices are cut up.
        nonnegative: Allow no negative codes, and no negative atoms either unless `nonnegative_atoms` says otherwise.
        nonnegative_atoms: Whether the atoms are kept non-negative. By default they are with `nonnegative`, except for
            signed data, which they could not fit: that with a tenth or more of its energy in negative entries.
        tol: The lasso's tolerance. A rough code gives nearly the same atoms.
        seed: Sets the first atoms and the order of the samples.

    Returns:
        A model with the `.atoms`, `(n_code, features)`, whose `.encode` finds codes in the same way.

    Example:
        >>> x = jnp.array([[3.0, 4.0], [-6.0, -8.0]])
        >>> [round(abs(value), 2) for value in sn.unsup.learn_dictionary(x, 1, 0.1, steps=5).atoms[0].tolist()]
        [0.6, 0.8]
    """
    require_sizes("learn_dictionary", n_code=n_code, batch_size=batch_size)
    examples, batches = _examples_and_batches(data, n_code, batch_size, seed)
    learner = OnlineLearner(
        examples,
        n_code,
        lam,
        penalty=chosen_penalty(penalty, nonnegative),
        k=k,
        error=error,
        steps=steps,
        nonnegative_atoms=nonnegative_atoms,
        tol=tol,
        seed=seed,
    )
    for batch in itertools.islice(batches, steps):
        learner.step(batch)
    if not learner.code_products.any():
        setting = "error" if lam is None else "lam"
        raise ValueError(f"learn_dictionary: every code was zero, so nothing was learned. Lower `{setting}=`.")
    return learner.model


class OnlineLearner:
    """`learn_dictionary` a batch at a time: atoms, and the running sums ZᵀZ and ZᵀX to which they are fitted.

    `examples` are rows of the data, from which the first atoms are drawn. `steps` is the planned number of steps.
    A learner with the same arguments that is given another's `state()` goes on to the same bits.
    """

    def __init__(
        self,
        examples: Any,
        n_code: int,
        lam: float | None = None,
        *,
        steps: int,
        penalty: Penalty | None = None,
        k: int | None = None,
        error: float | None = None,
        nonnegative_atoms: bool | None = None,
        tol: float = 0.05,
        seed: int = 0,
    ) -> None:
        require_jax("learn_dictionary")
        require_sizes("learn_dictionary", n_code=n_code, steps=steps)
        self.penalty = chosen_penalty(penalty)
        _check_coding(lam, k, error, self.penalty, tol)
        require_atoms(self.penalty, n_code)
        self.lam, self.k, self.error, self.tol, self.steps, self.seed = lam, k, error, tol, steps, seed

        rng = np.random.default_rng(seed)
        atoms = sampled_atoms(examples, n_code, rng)
        some = np.asarray(
            examples[rng.choice(len(examples), min(len(examples), _ROWS_FOR_UNITS), replace=False)], float
        )
        if nonnegative_atoms is None:
            nonnegative_atoms = is_nonnegative(self.penalty) and _is_mostly_nonnegative(some)
        self.nonnegative_atoms = bool(nonnegative_atoms)
        # In units near the data's size, the running sums neither overflow nor vanish.
        self.unit = _power_of_two(float(np.abs(some).max()) or lam or 1.0)

        self.atoms = self._allowed(atoms).astype(jnp.result_type(float))
        self.code_products = np.zeros((n_code, n_code), self.atoms.dtype)
        self.data_products = np.zeros_like(self.atoms)
        self.birth_steps = np.zeros(n_code, np.int32)
        self.steps_done = 0
        self._lasso_in_jax = jax.jit(
            lambda x, atoms, lam: lasso(x, atoms, lam, penalty=penalty, tol=tol, return_info=True)
        )

    @property
    def model(self) -> SparseCoder:
        """A model with a copy of the atoms as they are now."""
        decoder = Dense.from_weights(Param(self.atoms.copy()), bias=False)
        if self.lam is None:
            return OMPCoder(decoder, k=self.k, error=self.error)
        return SparseCoder(decoder, lam=self.lam, tol=self.tol, penalty=self.penalty)

    def step(self, batch: ArrayInput) -> float:
        """Learn from a matrix of samples, and return their mean energy under the atoms as they were."""
        from sennit.unsup.solvers.cpu_kernels.dictionary_update import accumulate, refit

        step, width = self.steps_done + 1, self.atoms.shape[1]
        x = np.array(np.asarray(batch) / self.unit, self.atoms.dtype, order="C")
        if x.shape[1] != width:
            raise ValueError(f"learn_dictionary: batch {step} has {x.shape[1]} features, not {width}.")
        codes, energies = self._omp_codes(x, step) if self.lam is None else self._lasso_codes(x, self.lam)
        if not np.isfinite(energies).all():
            raise ValueError("learn_dictionary: the data holds NaN or infinity.")

        kept = (1 - 1 / step) ** _FORGETTING
        self.code_products *= kept
        self.data_products *= kept
        accumulate(x, codes, self.code_products, self.data_products)
        refit(self.atoms, self.code_products, self.data_products, self.nonnegative_atoms)
        if step < _LAST_REPLACEMENT * self.steps:
            self._replace_rare_atoms(x, step)
        self.steps_done = step
        return float(energies.mean(dtype=float)) * self.unit * self.unit

    def state(self) -> dict[str, np.ndarray]:
        """Copies of all that the steps change."""
        return {name: getattr(self, name).copy() for name in _ARRAYS} | {
            "steps_done": np.array([self.steps_done], np.int32)
        }

    def restore(self, state: Mapping[str, ArrayInput]) -> None:
        """Go on from a `state()`."""
        for name in _ARRAYS:
            array = getattr(self, name)
            array[...] = np.reshape(np.asarray(state[name]), array.shape)
        self.steps_done = np.asarray(state["steps_done"]).item()

    def _omp_codes(self, x: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        squares = np.einsum("ij,ij->i", x, x)
        errors = np.full(len(x), (self.error or 0) / self.unit / self.unit)
        if self.k is None:
            errors = np.maximum(errors, _FIRST_SLACK * (1 - step / (_LAST_REPLACEMENT * self.steps)) * squares)
        limit = int(min(self.k or math.inf, *self.atoms.shape))
        codes, share_left = pursue_on_host(Problem(x, DenseOperator(self.atoms), 0.0), errors, limit)
        return codes, share_left * squares / 2

    def _lasso_codes(self, x: np.ndarray, lam: float) -> tuple[np.ndarray, np.ndarray]:
        if type(self.penalty) in (L1, WeightedL1):
            problem = Problem(x, DenseOperator(self.atoms), *for_solver(lam / self.unit, self.penalty))
            codes, info = solve_descent(problem, None, self.tol, _MAX_ITER)
            return codes, np.asarray(info.objective)
        # A penalty that is no norm means something else in other units.
        codes, info = self._lasso_in_jax(x * self.unit, self.atoms, lam)
        return np.asarray(codes) / self.unit, np.asarray(info.objective, float) / self.unit / self.unit

    def _replace_rare_atoms(self, x: np.ndarray, step: int) -> None:
        use = self.code_products.diagonal()
        rare = np.flatnonzero((use < _RARE * np.median(use)) & (step - self.birth_steps >= _PATIENCE))
        if len(rare):
            self.atoms[rare] = self._allowed(sampled_atoms(x, len(rare), np.random.default_rng([self.seed, step])))
            self.birth_steps[rare] = step
            self.code_products[rare] = self.code_products[:, rare] = self.data_products[rare] = 0

    def _allowed(self, atoms: np.ndarray) -> np.ndarray:
        return np.abs(atoms) if self.nonnegative_atoms else atoms


def _check_coding(lam: float | None, k: int | None, error: float | None, penalty: Penalty, tol: float) -> None:
    if (lam is None) == (k is None and error is None):
        raise ValueError("learn_dictionary needs either lam, for codes from the lasso, or `k=` or `error=`, for omp's.")
    if lam is None:
        require_stopping_rule("learn_dictionary", k, error)
        if type(penalty) is not L1 or is_nonnegative(penalty):
            raise ValueError(
                "learn_dictionary: omp's codes are signed, and have no penalty. Pass `lam=`, or "
                "`nonnegative_atoms=True` alone."
            )
    elif not (0 < lam < math.inf and tol > 0):
        raise ValueError(f"learn_dictionary: lam and tol must be positive, got {lam} and {tol}.")


def _examples_and_batches(data: Any, count: int, batch_size: int, seed: int) -> tuple[Any, Iterator[np.ndarray]]:
    """Rows from which to draw `count` first atoms, and the batches to learn from.

    `data` and the rows are anything that has a shape and takes an array of row numbers, or `data` is a stream.
    """
    is_list_of_rows = isinstance(data, list | tuple) and (not data or np.ndim(data[0]) < 2)
    if is_list_of_rows or isinstance(data, np.ndarray) or hasattr(data, "to_numpy") or hasattr(data, "toarray"):
        data = real_array(data, "the data")
    if hasattr(data, "shape"):
        _require_matrix(data.shape)
        loader = DataLoader(data, batch_size=min(batch_size, len(data)), shuffle=True, seed=seed, drop_last=True)
        return data, _batches(loader, batch_size)
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(f"learn_dictionary needs a matrix or an iterable of matrices, not {type(data).__name__}.")

    batches = _batches(data, batch_size)
    first_batches: list[np.ndarray] = []
    for batch in batches:
        first_batches.append(batch.copy())  # A stream may fill the same buffer again.
        if sum(map(len, first_batches)) >= count:
            break
    if not first_batches:
        raise ValueError("learn_dictionary: the stream has no samples.")
    return np.concatenate(first_batches), itertools.chain(first_batches, batches)


def _batches(stream: Iterable[ArrayInput], batch_size: int) -> Iterator[np.ndarray]:
    """The stream's matrices in pieces of at most `batch_size` rows, pass after pass until one is empty."""
    has_rows = True
    while has_rows:
        has_rows = False
        for item in stream:
            if isinstance(item, dict) or (isinstance(item, list | tuple) and item and np.ndim(item[0]) > 1):
                raise TypeError(
                    "learn_dictionary needs each batch to be one matrix. Leave the labels out of the stream."
                )
            matrix = np.asarray(real_array(item, "the data"))
            if matrix.shape[:1] == (0,):
                continue
            _require_matrix(matrix.shape)
            has_rows = True
            if matrix.dtype != np.float64:
                matrix = matrix.astype(jnp.result_type(float), copy=False)
            yield from np.array_split(matrix, math.ceil(len(matrix) / batch_size))


def _require_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not min(shape):
        raise ValueError(f"learn_dictionary needs a matrix with a sample in each row, got shape {shape}.")


def _is_mostly_nonnegative(x: np.ndarray) -> bool:
    squares = np.square(x, dtype=np.float64)
    return bool(squares[x < 0].sum() < _NEGATIVE_SHARE * squares.sum())


def _power_of_two(size: float) -> float:
    """One near `size`, so that dividing by it rounds nothing."""
    return math.ldexp(0.5, math.frexp(size)[1])
