"""Tables with default settings: filling empty cells beside scikit-learn's imputers, and `fit` beside PCA."""

import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.preprocessing import StandardScaler

import sennit as sn
from benchmarks.families import generator
from benchmarks.timing import show, timed

TABLES = ("wine", "breast_cancer", "diabetes", "digits")
# KNNImputer takes minutes for 100,000 rows, so it is fitted to all and fills only this many.
_KNN_ROWS = 2000


def standardised(imputer: KNNImputer | IterativeImputer, rows: int | None = None) -> Callable[[np.ndarray], np.ndarray]:
    """A peer that works in standard deviations, and fills the first `rows`."""

    def fill(x: np.ndarray) -> np.ndarray:
        scaler = StandardScaler()
        z = scaler.fit_transform(x)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return scaler.inverse_transform(imputer.fit(z).transform(z[:rows]) if rows else imputer.fit_transform(z))

    return fill


def with_holes(x: np.ndarray, share: float) -> np.ndarray:
    return np.where(generator().random(x.shape) < share, np.nan, x)


def error(filled: np.ndarray, x: np.ndarray, holed: np.ndarray) -> float:
    """The root-mean-square error of the removed cells, in standard deviations, over the columns that vary."""
    varies = x.std(axis=0) > 0
    errors = (filled - x)[:, varies] / x.std(axis=0)[varies]
    return float(np.sqrt(np.mean(errors[np.isnan(holed[:, varies])] ** 2)))


def filling() -> None:
    methods = (sn.unsup.impute, standardised(KNNImputer()), standardised(IterativeImputer(random_state=0)))
    print(f"\nError of filled cells, in standard deviations\n  {'':20}   Sennit      KNN Iterative ÷ better")
    ratios = []
    for name in TABLES:
        x = getattr(datasets, f"load_{name}")().data
        for share in (0.1, 0.3):
            holed = with_holes(x, share)
            errors = [error(method(holed), x, holed) for method in methods]
            ratios.append(errors[0] / min(errors[1:]))
            print(f"  {name:16}{share:>4.0%}" + "".join(f"{value:>9.3f}" for value in [*errors, ratios[-1]]))
    print(f"  Mean ratio {statistics.mean(ratios):.3f}, worst {max(ratios):.3f}")


def speed() -> None:
    rng = generator()
    x = rng.normal(size=(100_000, 10)) @ rng.normal(size=(10, 50)) + rng.normal(size=(100_000, 50))
    holed = with_holes(x, 0.1)
    sn.unsup.impute(holed[:100])  # Numba compiles.
    print("\nFilling a tenth of the cells of 50 columns, one run each")
    for name, method, rows in [
        ("Sennit", sn.unsup.impute, 10_000),
        ("Sennit", sn.unsup.impute, 100_000),
        ("KNNImputer, fitted to 100,000", standardised(KNNImputer(), _KNN_ROWS), 100_000),
        ("IterativeImputer", standardised(IterativeImputer(random_state=0)), 100_000),
    ]:
        seconds, filled = timed(lambda method=method, rows=rows: method(holed[:rows]))
        done = len(filled)
        found = error(filled, x[:done], holed[:done])
        print(f"  {name:30}{done:>8,} rows filled{show(seconds):>10}   error {found:.3f}", flush=True)


def accuracy(features: np.ndarray, labels: np.ndarray) -> float:
    """Of logistic regression, cross-validated. One scale serves all features, so that weak ones stay weak."""
    features = np.asarray(features, float)
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=10, random_state=0)
    scaled = features / np.sqrt(features.var(axis=0).mean())
    return cross_val_score(LogisticRegression(max_iter=2000), scaled, labels, cv=folds).mean()


def codes() -> None:
    print(f"\n`fit` with no options\n  {'':16}{'explained':>10}{'accuracy':>10}{'on PCA':>10}{'on all':>10}")
    for name in TABLES:
        x, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{name}.csv"
            header = ",".join(f"x{column}" for column in range(x.shape[1]))
            np.savetxt(path, x, "%.10g", ",", header=header, comments="")
            run = sn.unsup.fit(path)
        figures = [run.metrics["variance_explained"]]
        if name != "diabetes":  # Its target is no class.
            columns = StandardScaler().fit_transform(x)
            inputs = run.model.encode(x), PCA(0.95).fit_transform(columns), columns
            figures += [accuracy(features, labels) for features in inputs]
        print(f"  {name:16}" + "".join(f"{figure:>10.1%}" for figure in figures), flush=True)


PARTS = {"fill": filling, "codes": codes, "speed": speed}
