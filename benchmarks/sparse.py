"""The lasso, the convolutional lasso, OMP, dictionary learning and a ConvPSD step."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
import spams
import torch
from sklearn import decomposition, exceptions
from sporco.admm import bpdn, cbpdn
from torch.nn import functional

import sennit as sn
from benchmarks import peers, photos
from benchmarks.families import between, generator, summarise
from benchmarks.timing import race, timed
from sennit.unsup.models.coding import border_weights

TOL = 1e-3
warnings.simplefilter("ignore", exceptions.ConvergenceWarning)


def objective(x: np.ndarray, atoms: np.ndarray, lam: float, codes: Any) -> float:
    codes = np.asarray(codes, np.float64)
    return float(((x - codes @ atoms) ** 2).sum() / 2 + lam * np.abs(codes).sum()) / len(x)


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


def lasso(whitened: bool, lam: float) -> None:
    x, atoms = photos.patches(whitened)[1], photos.dictionary(whitened)

    def measure(codes: Any, rows: int = len(x)) -> float:
        return objective(x[:rows], atoms, lam, codes.toarray() if hasattr(codes, "toarray") else codes)

    exact = spams_lasso(x.astype(float), atoms.astype(float), lam).toarray()
    optimum = measure(exact)

    def sporco(rho: float, iterations: int = 1, rows: int = len(x)) -> Any:
        return bpdn.BPDN(atoms.T, x[:rows].T, lam, bpdn.BPDN.Options(admm_options(rho, iterations)))

    def scikit_learn(iterations: int) -> np.ndarray:
        options = {"algorithm": "lasso_cd", "alpha": lam, "max_iter": iterations, "n_jobs": -1}
        return decomposition.sparse_encode(x, atoms, **options)

    few = measure(exact[:500], 500)
    rho, _ = tuned_admm(lambda r: sporco(r, rows=500), (1, 2, 4, 8, 0.5, 0.25), lambda z: measure(z.T, 500) / few - 1)
    rho, iterations = tuned_admm(sporco, [rho], lambda codes: measure(codes.T) / optimum - 1)
    sweeps = next(n for n in (5, 10, 20, 40, 80, 160, 1000) if measure(scikit_learn(n)) <= optimum * (1 + TOL))
    contenders = {
        "Sennit lasso": lambda: sn.unsup.lasso(x, atoms, lam),
        "SPAMS lasso": lambda: spams_lasso(x, atoms, lam),
        f"SPORCO, ρ {rho}, {iterations} iterations": lambda: sporco(rho, iterations).solve().T,
        f"scikit-learn, {sweeps} sweeps": lambda: scikit_learn(sweeps),
    }
    title = f"S6. Lasso, 10,000 {'whitened' if whitened else 'contrast-normalised'} patches, 256 atoms, λ = {lam}"
    race(f"{title}; {(exact != 0).sum(1).mean():.0f} atoms a patch", contenders, within(optimum, measure), rounds=5)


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
    ours, theirs = ({"error": error}, {"eps": error}) if to_error else ({"k": k}, {"L": k})
    columns = np.asfortranarray(atoms.T)

    def check(results: dict[str, Any]) -> dict[str, str]:
        # SPAMS picks the atom that lowers the residual most, not the most correlated, so the codes differ a little.
        codes = {"Sennit omp": np.asarray(results["Sennit omp"]), "SPAMS omp": results["SPAMS omp"].T.toarray()}
        residuals = {name: ((x - z @ atoms) ** 2).sum(1) for name, z in codes.items()}
        counts = {name: (z != 0).sum(1) for name, z in codes.items()}
        for name in codes:
            assert residuals[name].max() <= 1.01 * error if to_error else counts[name].max() <= k
        return {name: f"{counts[name].mean():.1f} atoms, residual {residuals[name].mean():.3g}" for name in codes}

    contenders = {
        "Sennit omp": lambda: sn.unsup.omp(x, atoms, **ours),
        "SPAMS omp": lambda: spams.omp(x.T, columns, **theirs),
    }
    title = f"S11. OMP, {samples:,} sums of {k} of {len(atoms)} atoms, {features} features, to {next(iter(ours))}"
    return race(title, contenders, check, rounds=5)


def omp(cases: int = 8) -> None:
    """Half to a count, and half to an error."""
    rng = generator()
    shapes = [(between(rng, 64, 400), between(rng, 4, 32)) for _ in range(cases)]
    races = [omp_case(rng, features, k, to_error=case % 2 == 1) for case, (features, k) in enumerate(shapes)]
    summarise("S11. Time over Sennit's", races)


def conv_lasso(lam: float = 0.05) -> None:
    image, filters = photos.high_passed(photos.photos()[0])[100:356, 150:406, 0], photos.filters()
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
    rho, iterations = tuned_admm(sporco, (4, 8, 2, 16, 1), lambda codes: measure(codes) / optimum - 1)
    contenders = {
        "Sennit conv_lasso": ours,
        f"SPORCO, ρ {rho}, {iterations} iterations": lambda: sporco(rho, iterations).solve(),
    }
    title = f"S7. Convolutional lasso, 256×256, 32 filters of 9×9, λ = {lam}; {(codes != 0).mean():.1%} not zero"
    race(title, contenders, within(optimum, measure), rounds=5)


def dictionary_learning(lam: float = 0.1) -> None:
    data, held_out = photos.patches()

    def measure(atoms: Any) -> float:
        atoms = np.asarray(atoms, np.float32)
        return objective(held_out, atoms, lam, spams_lasso(held_out, atoms, lam).toarray())

    def with_sennit(batch: int, steps: int) -> Any:
        return sn.unsup.learn_dictionary(data, 256, lam, steps=steps, batch_size=batch).atoms

    def with_spams(batch: int, steps: int) -> Any:
        return spams.trainDL(data.T, K=256, lambda1=lam, iter=steps, batchsize=batch, verbose=False).T

    def with_scikit_learn(batch: int, steps: int) -> Any:
        options = {"alpha": lam, "batch_size": batch, "fit_algorithm": "cd", "transform_max_iter": 20}
        learner = decomposition.MiniBatchDictionaryLearning(256, random_state=0, **options)
        for rows in np.random.default_rng(0).integers(len(data), size=(steps, batch)):
            learner.partial_fit(data[rows])
        return learner.components_

    goal = measure(with_spams(512, 2 * len(data) // 512))

    def quickest(learn: Callable[[int, int], Any]) -> tuple[int, int]:
        """The batch size and the number of steps that reach the goal soonest, on a grid."""
        best, ladder = (np.inf, 0, 0), [50_000, 70_000, 100_000, 140_000, 200_000, 280_000, 400_000]
        for batch in (1024, 512, 256):
            for samples in ladder:
                seconds, atoms = timed(functools.partial(learn, batch, samples // batch))
                if measure(atoms) <= goal * (1 + TOL):
                    best = min(best, (seconds, batch, samples // batch))
                if 1.3 * seconds >= best[0]:  # The next rung could not be quicker.
                    break
        return best[1:]

    learners = {"Sennit": with_sennit, "SPAMS trainDL": with_spams, "scikit-learn": with_scikit_learn}
    contenders = {}
    for name, learn in learners.items():
        batch, steps = quickest(learn)
        contenders[f"{name}, {steps} × {batch}"] = functools.partial(learn, batch, steps)
    title = f"S8. Learning 256 atoms, λ = {lam}, to the held-out objective of two SPAMS epochs, {goal:.4f}"
    race(title, contenders, within(goal, measure), rounds=5)


def conv_psd(lam: float = 1.0, iterations: int = 20) -> None:
    x = sn.unsup.sample_patches([photos.high_passed(photo) for photo in photos.photos()], 25, 32, min_std=0.02)
    x = x / x.std()
    model = sn.unsup.ConvPSD(9, 1, 16, lam=lam, encoder="tanh", steps=iterations)
    affine, scale = model.encoder
    kernels = (affine.weight.transpose(3, 2, 0, 1), model.decoder.weight.transpose(2, 3, 0, 1))
    arrays = (*kernels, affine.bias, model.decoder.bias, scale.weight.reshape(1, -1, 1, 1))
    encoder, decoder, encoder_bias, bias, gain = (torch.nn.Parameter(peers.tensor(a).contiguous()) for a in arrays)
    weights = peers.tensor(border_weights((25, 25), (9, 9))[..., 0] ** 2)

    def torch_loss(x: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            decoder.div_(torch.linalg.vector_norm(decoder, dim=(1, 2, 3), keepdim=True))
        predicted = gain * torch.tanh(functional.conv2d(x, encoder, encoder_bias))
        with torch.no_grad():
            step = 1 / (float(torch.fft.rfft2(decoder, (25, 25)).abs().square().sum(0).max()) + 1)
            codes = ahead = predicted.detach()
            pull, t = step * codes, 1.0
            for _ in range(iterations):
                residual = (x - functional.conv_transpose2d(ahead, decoder, bias)).mul_(step * weights)
                new = functional.softshrink(
                    functional.conv2d(residual, decoder).add_(pull).add_(ahead, alpha=1 - step), step * lam
                )
                next_t = (1 + (1 + 4 * t**2) ** 0.5) / 2
                codes, ahead, t = new, torch.lerp(new, codes, (1 - t) / next_t), next_t
        misfit = weights * (functional.conv_transpose2d(codes, decoder, bias) - x) ** 2
        return (misfit.sum() / 2 + lam * codes.abs().sum() + ((predicted - codes) ** 2).sum() / 2) / len(x)

    steppers = {
        "Sennit ConvPSD": peers.sennit_step(lambda m, x: m.loss(x), model, jnp.asarray(x)),
        "PyTorch": peers.torch_step(
            torch_loss, [encoder, decoder, encoder_bias, bias, gain], peers.tensor(x).permute(0, 3, 1, 2)
        ),
    }
    title = f"S9. ConvPSD step, 32 patches of 25×25, 16 filters of 9×9, {iterations} FISTA iterations"
    race(title, steppers, peers.same_training(steppers), calls=10)


PARTS = {
    "lasso": lambda: [lasso(*case) for case in ((False, 0.2), (False, 0.1), (False, 0.03), (True, 0.1))],
    "conv-lasso": conv_lasso,
    "omp": omp,
    "dictionary": dictionary_learning,
    "conv-psd": conv_psd,
}
