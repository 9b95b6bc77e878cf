"""`evaluate`: how well an autoencoder stands in for its host's layer."""

from collections.abc import Iterator
from typing import Any

from sennit.data.streams import in_groups, lines_of_progress
from sennit.interpret.opening import open_autoencoder, stream_for
from sennit.interpret.report.corpora import StreamCorpus
from sennit.interpret.report.statistics import gather_statistics
from sennit.interpret.splicing import host_losses

MOST_TOKENS = 100_000
_ROWS_SORTED_TOGETHER = 1 << 13


def evaluate(
    run: Any,
    text: Any,
    *,
    host: Any = None,
    layer: str | int | None = None,
    context: int | None = None,
    max_tokens: int = MOST_TOKENS,
    **loading: Any,
) -> dict[str, float]:
    """Judge an autoencoder by what it does to its host. This is `sennit evaluate`.

    Args:
        run: A run's folder, a peer's folder, or what `fit`, `load` or `load_sae` returns.
        text: As for `activations`. It should be text that the autoencoder was not trained on.
        host: By default, the one that the run records.
        layer: Likewise.
        context: Likewise.
        max_tokens: Take the whole sequences within this many tokens of the text's start, and at least one.
        **loading: `tokenizer`, `device` and `trust_remote_code`, as for `activations`.

    Returns:
        `variance_explained`, `l0` and `dead_fraction`, in which the `outliers` among the `tokens` have no part. For a
        host that predicts the next token, its loss in nats as it is (`ce_own`), and with the reconstruction, zeros or
        the mean row at every position (`ce_spliced`, `ce_zero`, `ce_mean`); `ce_recovered`, which is
        (zero − spliced) / (zero − own); and `kl`, from its own predictions to the spliced ones.
    """
    pipeline = open_autoencoder(run)
    stream = stream_for(pipeline, text, host=host, layer=layer, context=context, **loading)
    corpus = StreamCorpus(stream, max_tokens)
    statistics = gather_statistics(pipeline, corpus, examples=1, keep_outliers=False)
    mean, show, done = stream.host.tensor(statistics.mean), lines_of_progress(), 0

    def batches() -> Iterator[dict[str, Any]]:
        nonlocal done
        for group in in_groups(corpus.passages(), _ROWS_SORTED_TOGETHER):
            for batch in stream.batches_for_logits(group):
                yield batch
                show(done := done + int(batch["attention_mask"].sum()))

    baselines = {"zero": lambda rows: 0 * rows, "mean": lambda rows: 0 * rows + mean}
    figures = host_losses(stream.host, stream.sites[0], pipeline, batches(), baselines)
    if figures and (gap := figures["ce_zero"] - figures["ce_own"]):
        figures["ce_recovered"] = (figures["ce_zero"] - figures["ce_spliced"]) / gap
    of_rows = statistics.figures()
    names = ("variance_explained", "l0", "dead_fraction", "outliers")
    return figures | {name: value for name in names if (value := of_rows[name]) is not None} | {"tokens": corpus.length}
