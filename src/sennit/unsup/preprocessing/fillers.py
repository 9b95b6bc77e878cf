"""The models that `impute` blends. Each fills the empty cells (NaN) of standardised rows."""

import math
from typing import NamedTuple, Self

import numpy as np

from sennit.unsup.preprocessing.gaussian import Gaussian

# A row that belongs to a component less than this is left out of its fit.
_LEAST_MEMBERSHIP = 0.01
# A column that is constant within the components still gets this share of a ridge.
_LEAST_VARIANCE = 0.1
_EM_STEPS, _LLOYD_STEPS = 5, 6
# A neighbour's cell that was itself filled counts this much, beside one that is known.
_FILLED_WEIGHT = 0.1
_QUERIES_AT_ONCE = 256


class Mixture(NamedTuple):
    """Student's t distributions, each with its share of the rows. The less `freedom`, the heavier their tails."""

    components: list[Gaussian]
    shares: np.ndarray
    freedom: float

    @classmethod
    def gaussian(cls, variances: np.ndarray) -> Self:
        """One Gaussian at the origin, with no correlation."""
        return cls([Gaussian(np.zeros(len(variances)), np.diag(variances))], np.ones(1), freedom=1e6)

    def fill(self, z: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The expectation of every cell, given the known cells of its row."""
        return self._expect(z)[0]

    def fitted(self, z: np.ndarray, prior_rows: float, memberships: np.ndarray | None = None) -> "Mixture":
        """The mixture after some steps of EM, regularised as by `prior_rows` rows with no correlation."""
        mixture = self
        for _ in range(_EM_STEPS):
            if memberships is None:
                memberships = mixture._expect(z)[1] if len(mixture.shares) > 1 else np.ones((1, len(z)))
            mixture, memberships = mixture._maximise(z, memberships, prior_rows), None
        return mixture

    def _expect(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The filled rows, and how much each belongs to each component, `(components, rows)`."""
        power = self.freedom + np.sum(~np.isnan(z), axis=1)
        filled, scores = np.zeros_like(z), np.empty((len(self.shares), len(z)))
        total = np.full(len(z), -np.inf)
        for score, component, share in zip(scores, self.components, self.shares):
            rows, distances, log_determinants, _ = component.condition(z)
            score[:] = math.log(share) - (log_determinants + power * np.log1p(distances / self.freedom)) / 2
            total = np.logaddexp(total, score)
            filled += np.exp(score - total)[:, None] * (rows - filled)
        return filled, np.exp(scores - total)

    def _maximise(self, z: np.ndarray, memberships: np.ndarray, prior_rows: float) -> "Mixture":
        power = self.freedom + np.sum(~np.isnan(z), axis=1)
        counts, means, scatters = [], [], []
        for component, membership in zip(self.components, memberships):
            members = membership > _LEAST_MEMBERSHIP
            if members.any():
                rows, distances, _, spread = component.condition(z[members], membership[members])
                weights = membership[members] * power[members] / (self.freedom + distances)
                counts.append(membership[members].sum())
                means.append(weights @ rows / weights.sum())
                rows = (rows - means[-1]) * np.sqrt(weights)[:, None]
                scatters.append(rows.T @ rows + spread)

        # A component with few rows borrows its shape from the others.
        pooled, pooled_rows = np.sum(scatters, axis=0) / sum(counts), z.shape[1] / 2
        prior = pooled_rows * pooled + prior_rows * np.diag(pooled.diagonal() + _LEAST_VARIANCE)
        components = [
            Gaussian(mean, (scatter + prior) / (count + pooled_rows + prior_rows))
            for count, mean, scatter in zip(counts, means, scatters)
        ]
        return Mixture(components, np.divide(counts, sum(counts)), self.freedom)


def cluster_memberships(filled: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rough k-means, from which a mixture starts: the centres, and 1 where a row belongs, `(count, rows)`."""
    centres = filled[rng.choice(len(filled), count, replace=False)]
    for _ in range(_LLOYD_STEPS):
        nearest = np.argmin(np.sum(centres**2, axis=1) - 2 * filled @ centres.T, axis=1)
        memberships = np.eye(count)[nearest].T
        centres = memberships @ filled / np.maximum(memberships.sum(axis=1, keepdims=True), 1)
    return centres, memberships


class Neighbours(NamedTuple):
    """A weighted mean of the `k` reference rows that are nearest in a row's known cells.

    Attributes:
        references: Filled rows.
        known: Which of their cells were known.
        rows: Their numbers in the table, sorted, so that no row is its own neighbour.
        k: How many neighbours a row has.
        residuals: A model of rows less their neighbours' mean. With it, a row's difference from its
            neighbours in its known cells is carried over to the empty ones.
    """

    references: np.ndarray
    known: np.ndarray
    rows: np.ndarray
    k: int
    residuals: Mixture | None = None

    def fill(self, z: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """An estimate of every cell of `z`, which holds these `rows` of the table."""
        references = self.references.astype(np.float32)
        terms = np.concatenate([references**2, -2 * references], axis=1).T
        parts = (slice(start, start + _QUERIES_AT_ONCE) for start in range(0, len(z), _QUERIES_AT_ONCE))
        means = np.concatenate([self._means(z[part], rows[part], terms) for part in parts])
        return means if self.residuals is None else means + self.residuals.fill(z - means, rows)

    def corrected(self) -> Self:
        """The same, with `residuals`."""
        z = np.where(self.known, self.references, np.nan)
        residuals = z - self.fill(z, self.rows)
        start = Mixture.gaussian(np.mean(np.nan_to_num(residuals) ** 2, axis=0) + 1e-6)
        return self._replace(residuals=start.fitted(residuals, z.shape[1] / 4))

    def _means(self, z: np.ndarray, rows: np.ndarray, terms: np.ndarray) -> np.ndarray:
        known, values = ~np.isnan(z), np.nan_to_num(z)
        scores = np.concatenate([known, values], axis=1, dtype=np.float32) @ terms
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        is_reference = self.rows[places] == rows
        scores[is_reference, places[is_reference]] = np.inf
        nearest = np.argpartition(scores, self.k - 1, axis=1)[:, : self.k]
        neighbours = self.references[nearest]
        squares = np.einsum("nkf,nf->nk", (neighbours - values[:, None]) ** 2, known)
        weights = np.where(self.known[nearest], 1, _FILLED_WEIGHT) / (squares[:, :, None] + 1e-6) ** 2
        return np.einsum("nkf,nkf->nf", weights, neighbours) / weights.sum(axis=1)
