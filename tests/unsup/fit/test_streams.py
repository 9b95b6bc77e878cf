"""`fit` on a stream of activations, and on a captured one."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import sennit as sn
from sennit.data.captures import Capture, write_capture
from sennit.data.hookpoints import Hookpoint
from sennit.data.streams import Passage, Stream
from sennit.unsup.fit import stream_samples
from tests.unsup.fit.samples import planted_rows

SMALL = {"atoms": 32, "k": 3, "batch_size": 32}


class Lookup(Stream):
    """A host whose row for a token is a row of a table. Layer n multiplies it by n."""

    name, paths, runs_host = "book.txt", (), True

    def __init__(self, layers=(1,), count=200, fail_after=None):
        self.lengths = 4 + np.arange(count) % 13
        self.table = planted_rows(int(self.lengths.sum())).astype(np.float32)
        self.hookpoints = tuple(Hookpoint("host", layer, module=f"h.{layer}", context=16) for layer in layers)
        self.widths = (16,) * len(layers)
        self.reads, self.fail_after = [], fail_after

    def passages(self):
        ends = np.cumsum(self.lengths)
        return (Passage(n, int(length), np.arange(ends[n] - length, ends[n])) for n, length in enumerate(self.lengths))

    def read(self, passages, capacity=None):
        if len(self.reads) == self.fail_after:
            raise KeyboardInterrupt
        self.reads.append([passage.number for passage in passages])
        rows = self.table[np.concatenate([passage.tokens for passage in passages])]
        rows = np.pad(rows, [(0, (capacity or len(rows)) - len(rows)), (0, 0)])
        return [jnp.asarray(int(point.layer) * rows) for point in self.hookpoints]

    def token_texts(self, tokens):
        return [f"<{token}>" for token in tokens]

    def picture(self, number):
        raise AssertionError

    def rows(self, numbers):
        return self.table[np.concatenate([p.tokens for p in self.passages() if p.number in numbers])]


@pytest.fixture(autouse=True)
def _small_buffer(monkeypatch):
    monkeypatch.setattr(stream_samples, "_LEAST_BUFFER_ROWS", 512)


def weights(run):
    return np.asarray(sn.destructure(run.model)[0])


def test_it_trains_on_each_passage_once_and_is_judged_on_others():
    stream = Lookup()
    run = sn.unsup.fit(stream, steps=53, **SMALL)
    first, held_out, *later = stream.reads
    assert sorted(first + held_out + [number for read in later for number in read]) == list(range(200))
    assert max(stream.lengths[read].sum() for read in stream.reads) <= 512
    assert first != list(range(len(first)))
    rows = stream.rows(held_out)
    explained = 1 - np.square(run.model(rows) - rows).sum() / np.square(rows - rows.mean(0)).sum()
    assert run.metrics["variance_explained"] == pytest.approx(explained, abs=1e-4)
    assert run.metrics["held_out_samples"] == len(rows)
    assert run.settings | {"model": "topk", "host": "host", "layer": "1", "context": 16} == run.settings
    assert run.model.model.hookpoint.module == "h.1"


@pytest.mark.slow
def test_by_default_the_host_runs_once_over_the_text_and_each_row_is_used_twice(monkeypatch):
    monkeypatch.setattr(stream_samples, "_FEWEST_STEPS", 1)
    monkeypatch.setattr(stream_samples, "_STRETCH_ROWS", 700)
    stream = Lookup()
    run = sn.unsup.fit(stream, **SMALL)
    assert run.metrics["steps"] == 2 * (stream.lengths.sum() - run.metrics["held_out_samples"]) // 32
    assert sorted(number for read in stream.reads for number in read) == list(range(200))


@pytest.mark.slow
def test_several_layers_share_one_pass_and_each_is_as_it_would_be_alone(tmp_path):
    both, alone = Lookup((1, 3)), Lookup((3,))
    runs, run = sn.unsup.fit(both, steps=40, out=tmp_path, **SMALL), sn.unsup.fit(alone, steps=40, **SMALL)
    assert both.reads == alone.reads
    np.testing.assert_array_equal(weights(runs["3"]), weights(run))
    for layer in "13":
        assert sn.load(tmp_path / layer / "model.safetensors").model.hookpoint.layer == layer
        assert not (tmp_path / layer / "filters.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("layers", [(1,), (1, 2)])
def test_a_stopped_run_resumes_to_the_same_bits_without_running_the_host_on_what_is_done(tmp_path, layers):
    options = {"steps": 70, "out": tmp_path, "checkpoint_every": 7, **SMALL}
    with pytest.raises(KeyboardInterrupt):
        sn.unsup.fit(Lookup(layers, fail_after=4), **options)
    again, whole = Lookup(layers), Lookup(layers)
    runs = sn.unsup.fit(again, resume=True, **options), sn.unsup.fit(whole, steps=70, **SMALL)
    resumed, expected = (run["2"] if len(layers) > 1 else run for run in runs)
    np.testing.assert_array_equal(weights(resumed), weights(expected))
    assert whole.reads[2] not in again.reads
    with pytest.raises(ValueError, match="checksum of the data"):
        sn.unsup.fit(Lookup(layers, count=190), resume=True, **options)


@pytest.mark.slow
def test_a_captured_stream_trains_to_the_same_model(tmp_path, monkeypatch):
    write_capture(Lookup(), tmp_path / "saved", Lookup().passages(), lambda done: None)
    live, saved = (sn.unsup.fit(data, steps=30, **SMALL) for data in (Lookup(), tmp_path / "saved"))
    np.testing.assert_array_equal(weights(saved), weights(live))
    assert saved.model.model.hookpoint.host == "host"


@pytest.mark.slow
def test_a_run_does_not_resume_on_the_capture_of_another_layer(tmp_path):
    write_capture(Lookup((1, 2)), tmp_path / "saved", Lookup().passages(), lambda done: None)
    sn.unsup.fit(tmp_path / "saved/1", steps=30, out=tmp_path / "run", **SMALL)
    with pytest.raises(ValueError, match="checksum of the data"):
        sn.unsup.fit(tmp_path / "saved/2", steps=40, out=tmp_path / "run", resume=True)


def test_a_capture_holds_plain_arrays_with_their_mask_and_their_origin(tmp_path):
    stream = Lookup((1, 2), count=3)
    assert write_capture(stream, tmp_path / "saved", stream.passages(), lambda done: None) == 15
    rows, mask, tokens = (np.load(tmp_path / f"saved/2/{name}.npy") for name in ("activations", "mask", "tokens"))
    assert (rows.shape, mask.sum(1).tolist(), tokens[mask].tolist()) == ((3, 16, 16), [4, 5, 6], list(range(15)))
    np.testing.assert_array_equal(rows[mask], 2 * stream.table)
    assert not rows[~mask].any()
    assert json.loads((tmp_path / "saved/2/capture.json").read_text())["layer"] == "2"
    assert Capture(tmp_path / "saved/1").token_texts([14]) == ["<14>"]
    with pytest.raises(sn.data.DataError, match="a folder of activations for each layer. Name one: .*1, "):
        sn.unsup.fit(tmp_path / "saved")
    with pytest.raises(ValueError, match="names all of the data"):
        sn.unsup.fit(tmp_path / "saved/1", validation=tmp_path / "saved/1")
    (tmp_path / "saved/1/mask.npy").write_bytes(b"")
    with pytest.raises(sn.data.DataError, match="mask.npy"):
        Capture(tmp_path / "saved/1")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Lookup(count=20), {}, "book.txt is too short: it gives 179 tokens"),
        (Lookup(), {"model": "dictionary"}, "trains an autoencoder"),
        (Lookup(), {"patch": 8}, "`patch=` has no use for a stream"),
        (Lookup(), {"validation": np.ones((40, 16))}, "both be streams"),
        (Lookup(), {"validation": Lookup([2])}, "is of layer 1, but `validation=` of layer 2"),
        (np.eye(40), {"reuse": 2}, "`reuse=` is for the activations that a host makes"),
        (np.eye(40), {"host": "gpt2"}, "sn.interpret.activations"),
    ],
)
def test_what_cannot_be_done_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        sn.unsup.fit(data, **options)
