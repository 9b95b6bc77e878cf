"""The lasso, the convolutional lasso and OMP."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn import decomposition, exceptions

import sennit as sn
from benchmarks import photos
from benchmarks.families import between, generator, optional, summarise
from benchmarks.timing import race

TOL = 1e-3
warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
spams, bpdn, cbpdn = optional("spams"), optional("sporco.admm.bpdn"), optional("sporco.admm.cbpdn")


def as_dense(codes: Any) -> np.ndarray:
    return codes.toarray() if hasattr(codes, "toarray") else np.asarray(codes)


def objective(x: np.ndarray, atoms: np.ndarray, lam: float, codes: Any) -> float:
    codes = as_dense(codes).astype(np.float64)
    return float(((x - codes @ atoms) ** 2).sum() / 2 + lam * np.abs(codes).sum()) / len(x)


def exact_codes(x: np.ndarray, atoms: np.ndarray, lam: float) -> np.ndarray:
    """From SPAMS's homotopy in double precision, where that is installed."""
    if spams:
        return as_dense(spams_lasso(x.astype(float), atoms.astype(float), lam))
    return np.asarray(sn.unsup.lasso(x, atoms, lam, tol=1e-6))


def spams_lasso(x: np.ndarray, atoms: np.ndarray, lam: float) -> Any:
    return spams.lasso(x.T, D=np.asfortranarray(atoms.T), lambda1=lam).T


def within(optimum: float, measure: Callable[[Any], float]) -> Callable[[dict[str, Any]], dict[str, str]]:
    def check(results: dict[str, Any]) -> dict[str, str]:
        errors = {name: measure(result) / optimum - 1 for name, result in results.items()}
        assert max(errors.values()) <= TOL, errors
        return {name: f"error {error:.0e}" for name, error in errors.items()}

    return check


def tuned_admm(make: Callable[[float], Any], rhos: Iterable[float], error: Callable[[Any], float]) -> tuple[float, int]:
    """The fixed ρ that reaches the tolerance soonest, and exactly how many iterations it needs."""
    best = (0.0, 1000)
    for rho in rhos:
        solver = make(rho)
        for count in range(1, best[1]):
            if error(solver.solve()) <= TOL:
                best = (rho, count)
                break
    return best


def admm_options(rho: float, iterations: int) -> dict[str, Any]:
    return {"rho": rho, "MaxMainIter": iterations, "RelaxParam": 1.8, "FastSolve": True, "AutoRho": {"Enabled": False}}


def lasso_case(size: int, count: int, lam: float, whitened: bool, samples: int = 4000) -> dict[str, float]:
    x, atoms = photos.patches(whitened, size)[1][:samples], photos.dictionary(whitened, size, count)
    exact = exact_codes(x, atoms, lam)

    def error_on(rows: int) -> Callable[[Any], float]:
        optimum = objective(x[:rows], atoms, lam, exact[:rows])
        return lambda codes: objective(x[:rows], atoms, lam, codes) / optimum - 1

    def sporco(rho: float, iterations: int = 1, rows: int = samples) -> Any:
        return bpdn.BPDN(atoms.T, x[:rows].T, lam, bpdn.BPDN.Options(admm_options(rho, iterations)))

    def scikit_learn(iterations: int) -> np.ndarray:
        options = {"algorithm": "lasso_cd", "alpha": lam, "max_iter": iterations, "n_jobs": -1}
        return decomposition.sparse_encode(x, atoms, **options)

    error, error_of_few = error_on(samples), error_on(200)
    sweeps = next(n for n in (5, 10, 20, 40, 80, 160, 1000) if error(scikit_learn(n)) <= TOL)
    contenders = {
        "Sennit lasso": lambda: sn.unsup.lasso(x, atoms, lam),
        f"scikit-learn; {sweeps} sweeps": lambda: scikit_learn(sweeps),
    }
    if spams:
        contenders["SPAMS"] = lambda: spams_lasso(x, atoms, lam)
    if bpdn:
        rho, _ = tuned_admm(lambda r: sporco(r, rows=200), (1, 2, 4, 8, 0.5, 0.25), lambda z: error_of_few(z.T))
        rho, iterations = tuned_admm(sporco, [rho], lambda codes: error(codes.T))
        contenders[f"SPORCO; ρ {rho}, {iterations} iterations"] = lambda: sporco(rho, iterations).solve().T
    measure = functools.partial(objective, x, atoms, lam)
    kind = "whitened" if whitened else "contrast-normalised"
    title = f"S6. Lasso, {samples:,} {kind} patches of {size}×{size}, {count} atoms, λ = {lam}"
    title += f"; {(exact != 0).sum(1).mean():.0f} atoms a patch"
    times = race(title, contenders, within(measure(exact), measure), rounds=5)
    return times | {"the fastest peer": min(list(times.values())[1:])}


def lasso(cases: int = 6) -> None:
    """Whitened patches have the denser codes. The first case has them at the least λ."""
    rng = generator()
    shapes = [(between(rng, 8, 16), between(rng, 128, 1024), between(rng, 30, 200) / 1000) for _ in range(cases)]
    shapes[0] = *shapes[0][:2], 0.03
    races = [lasso_case(*shape, whitened=case % 2 == 0) for case, shape in enumerate(shapes)]
    summarise("S6. Time over Sennit's", races)


def omp_case(
    rng: np.random.Generator, features: int, k: int, to_error: bool, samples: int = 10_000
) -> dict[str, float]:
    """Race on noisy sums of `k` random atoms."""
    atoms = rng.normal(size=(4 * features, features)).astype(np.float32)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    noise = 0.1 * (k / features) ** 0.5
    x = rng.normal(0, noise, (samples, features)).astype(np.float32)
    for _ in range(k):
        x += rng.normal(size=(samples, 1)).astype(np.float32) * atoms[rng.integers(len(atoms), size=samples)]
    error = features * (1.15 * noise) ** 2
    # Without both `eps` and `lambda1`, SPAMS sometimes takes no atoms at all.
    ours, theirs = ({"error": error}, {"eps": error}) if to_error else ({"k": k}, {"L": k, "eps": 0.0})
    columns = np.asfortranarray(atoms.T)

    def check(results: dict[str, Any]) -> dict[str, str]:
        # SPAMS picks the atom that lowers the residual most, not the most correlated, so the codes differ a little.
        codes = {name: as_dense(result) for name, result in results.items()}
        residuals = {name: ((x - z @ atoms) ** 2).sum(1) for name, z in codes.items()}
        counts = {name: (z != 0).sum(1) for name, z in codes.items()}
        for name in codes:
            assert residuals[name].max() <= 1.01 * error if to_error else counts[name].max() <= k
            assert residuals[name].mean() <= 2 * residuals["Sennit omp"].mean()
        return {name: f"{counts[name].mean():.1f} atoms, residual {residuals[name].mean():.3g}" for name in codes}

    contenders = {"Sennit omp": lambda: sn.unsup.omp(x, atoms, **ours)}
    if spams:
        contenders["SPAMS omp"] = lambda: spams.omp(x.T, columns, **theirs, lambda1=0.0).T
    title = f"S11. OMP, {samples:,} sums of {k} of {len(atoms)} atoms, {features} features, to {next(iter(ours))}"
    return race(title, contenders, check, rounds=5)


def omp(cases: int = 8) -> None:
    """Half to a count, and half to an error."""
    rng = generator()
    shapes = [(between(rng, 64, 400), between(rng, 4, 32)) for _ in range(cases)]
    races = [omp_case(rng, features, k, to_error=case % 2 == 1) for case, (features, k) in enumerate(shapes)]
    summarise("S11. Time over Sennit's", races)


def conv_lasso_case(length: int, size: int, count: int, lam: float) -> dict[str, float]:
    image = photos.high_passed(photos.photos()[0])[100 : 100 + length, 150 : 150 + length, 0]
    filters = photos.filters(size, count)
    spectra = np.fft.rfft2(filters[:, :, 0].astype(float), image.shape, axes=(0, 1))

    def measure(codes: Any) -> float:
        codes = np.asarray(codes, float).reshape(*image.shape, -1)
        fitted = np.fft.irfft2((np.fft.rfft2(codes, axes=(0, 1)) * spectra).sum(-1), image.shape)
        return float(((image - fitted) ** 2).sum() / 2 + lam * np.abs(codes).sum())

    def sporco(rho: float, iterations: int = 1) -> Any:
        options = cbpdn.ConvBPDN.Options({**admm_options(rho, iterations), "HighMemSolve": True})
        return cbpdn.ConvBPDN(filters[:, :, 0], image, lam, options, dimK=0)

    ours = functools.partial(sn.unsup.conv_lasso, image[None, :, :, None], filters, lam, boundary="circular")
    codes, info = ours(tol=1e-6, return_info=True)
    optimum = measure(codes) - float(info.gap[0])
    contenders = {"Sennit conv_lasso": ours}
    if cbpdn:
        rho, iterations = tuned_admm(sporco, (4, 8, 2, 16, 1), lambda codes: measure(codes) / optimum - 1)
        contenders[f"SPORCO; ρ {rho}, {iterations} iterations"] = lambda: sporco(rho, iterations).solve()
    title = f"S7. Convolutional lasso, {length}×{length}, {count} filters of {size}×{size}, λ = {lam}"
    return race(f"{title}; {(codes != 0).mean():.1%} not zero", contenders, within(optimum, measure), rounds=5)


def conv_lasso(cases: int = 3) -> None:
    rng, races = generator(), []
    for _ in range(cases):
        length, size, count = between(rng, 96, 256, 32), between(rng, 6, 12), between(rng, 16, 48)
        races.append(conv_lasso_case(length, size, count, lam=between(rng, 30, 100) / 1000))
    summarise("S7. Time over Sennit's", races)


PARTS = {"lasso": lasso, "conv-lasso": conv_lasso, "omp": omp}
