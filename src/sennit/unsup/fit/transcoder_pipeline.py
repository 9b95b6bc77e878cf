"""A transcoder together with the preprocessing of its input and of its target."""

import jax
import numpy as np

from sennit.core.types import ArrayInput
from sennit.unsup.fit.pipeline import Pipeline, Preprocessor
from sennit.unsup.sae.autoencoders import SparseAutoEncoder


class TranscoderPipeline(Pipeline):
    """What `sennit train --target` saves. It takes raw rows, and gives rows in the target's own units.

    Args:
        preprocess: From raw rows to those that the model takes.
        model: A transcoder.
        target: From raw targets to those that the model predicts. Its inverse is applied to the model's output.

    Example:
        >>> x, y = jnp.eye(4), 500 + 100 * jnp.eye(4, 3)
        >>> into, out = (sn.unsup.Preprocessor(a.shape[1:], None, None, sn.unsup.standardization(a)) for a in (x, y))
        >>> pipeline = TranscoderPipeline(into, sn.unsup.sparse_autoencoder(4, 8, sn.unsup.TopK(2), n_out=3), out)
        >>> pipeline.encode(x).shape, pipeline(x).shape
        ((4, 8), (4, 3))
    """

    model: SparseAutoEncoder

    def __init__(self, preprocess: Preprocessor, model: SparseAutoEncoder, target: Preprocessor) -> None:
        if target.contrast is not None:
            raise ValueError("TranscoderPipeline: a target's contrast cannot be restored. Give it no contrast layer.")
        super().__init__(preprocess, model)
        self.target = target

    def decode(self, codes: ArrayInput) -> jax.Array:
        """The targets that codes stand for. A skip connection is left out, since it needs the input.

        Args:
            codes: `(n, atoms)`, as from `encode`.

        Returns:
            Rows `(n, n_out)` in the target's own units.
        """
        return self.target._arranged_as(self.target._unscaled(self.model.decoder(codes)), codes)

    def loss(self, x: ArrayInput, target: ArrayInput | None = None) -> jax.Array:
        """What training lowers.

        Args:
            x: Raw rows `(n, features)`.
            target: Their raw targets `(n, n_out)`. They must be given.

        Returns:
            The model's mean loss on the prepared rows and targets.
        """
        if target is None:
            raise TypeError("A transcoder's loss needs the targets too: call loss(x, target).")
        if np.shape(x)[:-1] != np.shape(target)[:-1]:
            raise ValueError(f"The input has shape {np.shape(x)}, but the target {np.shape(target)}.")
        return self.model.loss(self.prepare(x), self.target(target))

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Predict the targets.

        Args:
            x: Raw rows `(n, features)`.

        Returns:
            Rows `(n, n_out)` in the target's own units.
        """
        return self.target._arranged_as(self.target._unscaled(self.model(self.prepare(x))), x)
