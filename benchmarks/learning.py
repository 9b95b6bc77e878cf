"""Learning atoms: a dictionary to a given objective, and a step of ConvPSD."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from sklearn import decomposition

import sennit as sn
from benchmarks import peers, photos
from benchmarks.families import between, generator, optional, summarise
from benchmarks.sparse import TOL, exact_codes, objective, spams, within
from benchmarks.timing import race, timed
from sennit.unsup.coding.coding import border_weights

torch = optional("torch")
LAM, ITERATIONS = 1.0, 20


def dictionary_case(size: int, count: int, lam: float) -> dict[str, float]:
    data, held_out = (part[:rows] for part, rows in zip(photos.patches(size=size), (20_000, 2000)))

    def measure(atoms: Any) -> float:
        atoms = np.asarray(atoms, np.float32)
        return objective(held_out, atoms, lam, exact_codes(held_out, atoms, lam))

    def with_sennit(batch: int, steps: int) -> Any:
        return sn.unsup.learn_dictionary(data, count, lam, steps=steps, batch_size=batch).atoms

    def with_spams(batch: int, steps: int) -> Any:
        return spams.trainDL(data.T, K=count, lambda1=lam, iter=steps, batchsize=batch, verbose=False).T

    def with_scikit_learn(batch: int, steps: int) -> Any:
        options = {"alpha": lam, "batch_size": batch, "fit_algorithm": "cd", "transform_max_iter": 20}
        learner = decomposition.MiniBatchDictionaryLearning(count, random_state=0, **options)
        for rows in np.random.default_rng(0).integers(len(data), size=(steps, batch)):
            learner.partial_fit(data[rows])
        return learner.components_

    goal = measure((with_spams if spams else with_scikit_learn)(512, 2 * len(data) // 512))

    def quickest(learn: Callable[[int, int], Any]) -> tuple[int, int]:
        """The batch size and the number of steps that reach the goal soonest, on a grid."""
        best, ladder = (np.inf, 0, 0), [14_000, 20_000, 28_000, 40_000, 56_000, 80_000, 160_000]
        for batch in (1024, 512, 256):
            for samples in ladder:
                seconds, atoms = timed(functools.partial(learn, batch, samples // batch))
                if measure(atoms) <= goal * (1 + TOL):
                    best = min(best, (seconds, batch, samples // batch))
                if 1.3 * seconds >= best[0]:  # The next rung could not be quicker.
                    break
        return best[1:]

    learners = {"Sennit": with_sennit, "scikit-learn": with_scikit_learn} | (
        {"SPAMS trainDL": with_spams} if spams else {}
    )
    contenders = {}
    for name, learn in learners.items():
        batch, steps = quickest(learn)
        if not steps:
            assert name != "Sennit", "Sennit did not reach the goal."
            print(f"{name} takes no part in the next race, since it did not reach the goal.")
            continue
        contenders[f"{name}; {steps} × {batch}"] = functools.partial(learn, batch, steps)
    title = (
        f"S8. Learning {count} atoms of {size}×{size}, λ = {lam}, to the held-out objective of two epochs, {goal:.4f}"
    )
    return race(title, contenders, within(goal, measure), rounds=5)


def conv_psd_case(batch: int, length: int, size: int, count: int) -> dict[str, float]:
    x = sn.unsup.sample_patches([photos.high_passed(photo) for photo in photos.photos()], length, batch, min_std=0.02)
    x = x / x.std()
    model = sn.unsup.ConvPSD(size, 1, count, lam=LAM, encoder="tanh", steps=ITERATIONS)
    steppers = {"Sennit ConvPSD": peers.sennit_step(lambda m, x: m.loss(x), model, jnp.asarray(x))}
    if torch:
        steppers["PyTorch"] = conv_psd_in_torch(model, x)
    title = f"S9. ConvPSD step, {batch} patches of {length}×{length}, {count} filters of {size}×{size}"
    return race(title, steppers, peers.same_training(steppers))


def conv_psd_in_torch(model: Any, x: np.ndarray) -> peers.Stepper:
    functional, lengths = torch.nn.functional, x.shape[1:3]
    affine, scale = model.encoder
    kernels = (affine.weight.transpose(3, 2, 0, 1), model.decoder.weight.transpose(2, 3, 0, 1))
    arrays = (*kernels, affine.bias, model.decoder.bias, scale.weight.reshape(1, -1, 1, 1))
    encoder, decoder, encoder_bias, bias, gain = (torch.nn.Parameter(peers.tensor(a).contiguous()) for a in arrays)
    weights = peers.tensor(border_weights(lengths, affine.weight.shape[:2])[..., 0] ** 2)

    def torch_loss(x: Any) -> Any:
        with torch.no_grad():
            decoder.div_(torch.linalg.vector_norm(decoder, dim=(1, 2, 3), keepdim=True))
        predicted = gain * torch.tanh(functional.conv2d(x, encoder, encoder_bias))
        with torch.no_grad():
            step = 1 / (float(torch.fft.rfft2(decoder, lengths).abs().square().sum(0).max()) + 1)
            codes = ahead = predicted.detach()
            pull, t = step * codes, 1.0
            for _ in range(ITERATIONS):
                residual = (x - functional.conv_transpose2d(ahead, decoder, bias)).mul_(step * weights)
                new = functional.softshrink(
                    functional.conv2d(residual, decoder).add_(pull).add_(ahead, alpha=1 - step), step * LAM
                )
                next_t = (1 + (1 + 4 * t**2) ** 0.5) / 2
                codes, ahead, t = new, torch.lerp(new, codes, (1 - t) / next_t), next_t
        misfit = weights * (functional.conv_transpose2d(codes, decoder, bias) - x) ** 2
        return (misfit.sum() / 2 + LAM * codes.abs().sum() + ((predicted - codes) ** 2).sum() / 2) / len(x)

    parameters = [encoder, decoder, encoder_bias, bias, gain]
    return peers.torch_step(torch_loss, parameters, peers.tensor(x).permute(0, 3, 1, 2))


def dictionaries(cases: int = 3) -> None:
    rng = generator()
    shapes = [(between(rng, 8, 16), between(rng, 128, 384), between(rng, 50, 200) / 1000) for _ in range(cases)]
    summarise("S8. Time over Sennit's", [dictionary_case(*shape) for shape in shapes])


def conv_psd(cases: int = 6) -> None:
    rng, races = generator(), []
    for _ in range(cases):
        batch, length = between(rng, 16, 64), between(rng, 20, 40)
        races.append(conv_psd_case(batch, length, size=between(rng, 5, 11), count=between(rng, 8, 64)))
    summarise("S9. Time over Sennit's", races)


PARTS = {"dictionary": dictionaries, "conv-psd": conv_psd}
