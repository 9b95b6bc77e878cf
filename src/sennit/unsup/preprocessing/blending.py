"""Choosing and blending the models that fill standardised rows, by their errors on known cells that are hidden."""

import math
from collections.abc import Sequence

import numpy as np

from sennit.unsup.preprocessing.fillers import Mixture, Neighbours, cluster_memberships
from sennit.unsup.preprocessing.gaussian import Gaussian

# These bound what is fitted, so that time grows only in proportion to the table's size.
_MOST_ROWS, _MOST_REFERENCES = 20_000, 8192
_STEP_WORK = 6e9  # Multiplications in one step of EM.
_ROWS_AT_ONCE = 4096

_HIDDEN_CELLS, _MOST_FOLDS = 8000, 10
_RESAMPLES = 30
_LEAST_WEIGHT = 0.02
# A search for settings stops at one that lowers the error by less than this share.
_GAIN = 0.003

# Rounding would outweigh a prior of less than this share of the rows.
_LEAST_PRIOR = 1e-7
_HEAVY_TAILS = 6.0
_COMPONENTS = (3, 8, 20, 50, 120)
_ROWS_PER_COMPONENT = 8
_NEIGHBOURS = (4, 16)


def blended_fill(z: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Standardised rows, filled, and the error on the hidden cells."""
    empty = np.isnan(z)
    counts, width = empty.sum(axis=1), z.shape[1]
    row_work = float(np.mean(np.minimum(counts, width - counts).astype(float) ** 3) / 3 + 4 * width**2)
    rows = _sample_of_rows(empty, int(np.clip(_STEP_WORK / 3 / row_work, 4 * width, _MOST_ROWS)), rng)
    blend = _Blend(z[rows], rows, empty, rng)
    filled = np.where(empty, 0, z)
    if not len(blend.truth):
        return filled, math.nan

    prior_rows = _add_gaussians(blend)
    _add_mixtures(blend, prior_rows, min(len(rows) / _ROWS_PER_COMPONENT, _STEP_WORK / row_work / len(rows)), rng)
    _add_neighbours(blend, rng)

    weights = blend.weights(_RESAMPLES)
    incomplete = np.flatnonzero((counts > 0) & (counts < width))
    for start in range(0, len(incomplete), _ROWS_AT_ONCE):
        part = incomplete[start : start + _ROWS_AT_ONCE]
        filled[part] = np.mean([blend.fill(weights, fold, z[part], part) for fold in range(len(blend.folds))], axis=0)
    return filled, blend.error(weights)


def _sample_of_rows(empty: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """About `count` rows that are not empty, sorted, among which every column has known cells."""
    shuffled = rng.permutation(np.flatnonzero(~empty.all(axis=1)))
    chosen, others = [shuffled[:count]], shuffled[count:]
    for column in np.flatnonzero(np.sum(~empty[chosen[0]], axis=0) < count / 20):
        chosen.append(others[~empty[others, column]][: count // 20])
    return np.unique(np.concatenate(chosen))


class _Blend:
    """Copies of some rows, the folds, each with other known cells hidden; and models with their errors on those.

    A candidate is one kind of model, fitted to each fold. The first is always the column's mean.
    """

    def __init__(self, z: np.ndarray, rows: np.ndarray, empty: np.ndarray, rng: np.random.Generator) -> None:
        self.rows, self.rng = rows, rng
        # Columns count as much as they have cells to fill. A fold hides at most a tenth of a column.
        gaps = empty.sum(axis=0)
        known = np.sum(~np.isnan(z), axis=0) * (gaps > 0)
        count = min(math.ceil(_MOST_FOLDS * _HIDDEN_CELLS / known.sum()), _MOST_FOLDS)
        wanted = np.ceil(np.minimum(_HIDDEN_CELLS * gaps / gaps.sum(), known * count / _MOST_FOLDS)).astype(int)
        wanted[known < 3] = 0
        fold_of = np.full(z.shape, -1)
        for column in np.flatnonzero(wanted):
            cells = rng.choice(np.flatnonzero(~np.isnan(z[:, column])), wanted[column], replace=False)
            fold_of[cells, column] = (column + np.arange(len(cells))) % count
        self._hidden = [fold_of == fold for fold in np.unique(fold_of[fold_of >= 0])]
        self.folds = [np.where(hidden, np.nan, z) for hidden in self._hidden]
        folds, places, columns = np.nonzero(np.reshape(self._hidden, (-1, *z.shape)))
        self.truth = z[places, columns]
        # Hiding makes a gap that is alone in its row rarer than it is in the table, and such a gap is easier to fill.
        is_alone = np.isnan(np.reshape(self.folds, (-1, *z.shape))).sum(axis=2)[folds, places] == 1
        alone_share = np.sum(empty.sum(axis=1) == 1) / gaps.sum()
        shares = np.where(is_alone, alone_share / (is_alone.sum() + 10), (1 - alone_share) / (np.sum(~is_alone) + 10))
        importance = gaps[columns] / wanted[columns] * (shares + 1e-12)
        self._importance = importance / importance.sum()
        self._candidates: list[Sequence[Mixture | Neighbours]] = []
        self._fills: dict[int, list[np.ndarray]] = {}
        self._errors = [-self.truth]

    def add(self, models: Sequence[Mixture | Neighbours]) -> float:
        """Take a model for each fold as a candidate, and return its own error."""
        estimates = []
        for model, z, hidden in zip(models, self.folds, self._hidden):
            some = hidden.any(axis=1)
            estimates.append(model.fill(z[some], self.rows[some])[hidden[some]])
        self._candidates.append(models)
        self._errors.append(np.concatenate(estimates) - self.truth)
        return math.sqrt(self._importance @ self._errors[-1] ** 2)

    def weights(self, resamples: int = 0) -> np.ndarray:
        """The convex weights with the least error. Averaged over resampled cells, they depend less on luck."""
        from scipy.optimize import nnls

        errors = np.array(self._errors)
        errors /= math.sqrt(np.min(errors**2 @ self._importance)) + 1e-12
        total = np.zeros(len(errors))
        for counts in self.rng.exponential(size=(resamples, len(self.truth))) if resamples else [1]:
            root = np.linalg.qr((errors * np.sqrt(counts * self._importance)).T, mode="r")
            # The least ‖Rw‖² + (Σw − 1)² lies in the direction of the least ‖Rw‖² with Σw = 1.
            found = nnls(np.r_[root, np.ones((1, len(errors)))], np.r_[np.zeros(len(root)), 1], maxiter=1000)[0]
            total += found / found.sum()
        total[total < _LEAST_WEIGHT * total.sum()] = 0
        return total / total.sum()

    def error(self, weights: np.ndarray) -> float:
        return math.sqrt(self._importance @ (weights @ np.array(self._errors)) ** 2)

    def fill(self, weights: np.ndarray, fold: int, z: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """These `rows` of the table, filled by one fold's models."""
        pairs = zip(weights[1:], self._candidates)
        return np.where(np.isnan(z), sum(weight * models[fold].fill(z, rows) for weight, models in pairs if weight), z)

    def filled_folds(self) -> list[np.ndarray]:
        """The folds, filled by the best blend so far."""
        weights = {index: weight for index, weight in enumerate(self.weights()[1:]) if weight}
        for index in weights.keys() - self._fills.keys():
            self._fills[index] = [model.fill(z, self.rows) for model, z in zip(self._candidates[index], self.folds)]
        return [
            np.where(np.isnan(z), sum(weight * self._fills[index][fold] for index, weight in weights.items()), z)
            for fold, z in enumerate(self.folds)
        ]


def _add_gaussians(blend: _Blend) -> float:
    """Gaussians with less and less regularisation, while that helps. Returns the best, in prior rows."""
    width = blend.folds[0].shape[1]
    models = [Mixture.gaussian(np.ones(width))] * len(blend.folds)
    best, least = (models, 0.0), math.inf
    for prior_rows in np.maximum(width * 5.0 ** -np.arange(-1, 14), _LEAST_PRIOR * len(blend.rows)):
        models = [model.fitted(z, prior_rows) for model, z in zip(models, blend.folds)]
        error = blend.add(models)
        has_gained = error < (1 - _GAIN) * least
        if error < least:
            best, least = (models, prior_rows), error
        if not has_gained and prior_rows < width:
            break
    models, prior_rows = best
    blend.add([model._replace(freedom=_HEAVY_TAILS).fitted(z, prior_rows) for model, z in zip(models, blend.folds)])
    return prior_rows


def _add_mixtures(blend: _Blend, gaussian_prior: float, most_components: float, rng: np.random.Generator) -> None:
    """Mixtures with more and more components, while that helps."""
    width = blend.folds[0].shape[1]
    prior_rows = float(np.clip(gaussian_prior, width / 20, width / 2))
    error = math.inf
    for count in (count for count in _COMPONENTS if count <= most_components):
        models = []
        for z, filled in zip(blend.folds, blend.filled_folds()):
            centres, memberships = cluster_memberships(filled, count, rng)
            within = filled - memberships.T @ centres
            covariance = (within.T @ within + prior_rows * np.eye(width)) / len(z)
            start = Mixture(
                [Gaussian(centre, covariance) for centre in centres], memberships.mean(axis=1), _HEAVY_TAILS
            )
            models.append(start.fitted(z, prior_rows, memberships))
        blend.add(models)
        before, error = error, blend.error(blend.weights())
        if error > (1 - _GAIN * count / 8) * before:  # A dearer mixture must gain more.
            break


def _add_neighbours(blend: _Blend, rng: np.random.Generator) -> None:
    some = np.sort(rng.permutation(len(blend.rows))[:_MOST_REFERENCES])
    pairs = list(zip(blend.folds, blend.filled_folds()))
    for k in _NEIGHBOURS:
        if k < len(some):
            models = [Neighbours(filled[some], ~np.isnan(z[some]), blend.rows[some], k) for z, filled in pairs]
            blend.add(models)
            blend.add([model.corrected() for model in models])
