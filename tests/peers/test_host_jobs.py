"""From a host's name to trusted features, against hooks that are written here in plain PyTorch."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import skimage.data
from PIL import Image

import sennit as sn
from sennit.cli.main import run
from sennit.data import texts

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

# English that every Python has.
TEXT = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
SMALL = ["--atoms", 48, "--k", 4, "--steps", 30, "--batch-size", 64]


@pytest.fixture
def sennit(capsys):
    def call(*arguments, status=0):
        found = run(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.out + printed.err

    return call


def tokenizer_with(template):
    model = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    model.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    specials = ["<pad>", "<s>", "</s>", "<unk>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=specials, show_progress=False)
    model.train_from_iterator([TEXT[:50_000]], trainer)
    model.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), specials))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, **names)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Small random models of four families, each in a folder, and some text."""
    folder, t = tmp_path_factory.mktemp("hosts"), transformers
    of_text = {"vocab_size": 300, "max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 2, **SIZES}
    torch.manual_seed(0)
    models = {
        "gpt2": (t.GPT2LMHeadModel(t.GPT2Config(**of_text)), tokenizer_with("$A")),
        "llama": (t.LlamaForCausalLM(t.LlamaConfig(**of_text)), tokenizer_with("<s> $A")),
        "bert": (t.BertForMaskedLM(t.BertConfig(**of_text)), tokenizer_with("<s> $A </s>")),
        "vit": (
            t.ViTModel(t.ViTConfig(image_size=32, patch_size=8, **SIZES)),
            t.ViTImageProcessorPil(size={"height": 32, "width": 32}),
        ),
    }
    for name, (model, tokenizer) in models.items():
        for tensor in model.state_dict().values():
            tensor.normal_(float(tensor.mean() > 0.5), 0.3)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    (folder / "book.txt").write_text(TEXT[:12_000], "utf-8")
    lines = [TEXT[20_000 + 300 * n :][: 20 + 37 * (n % 8)].strip() for n in range(40)]
    (folder / "lines.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines), "utf-8")
    return folder


def windows(host, documents, context):
    """Token numbers, as the manual says that text is cut."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(host)
    before, after = {"llama": ([1], []), "bert": ([1], [2])}.get(Path(host).name, ([], []))
    room = context - len(before + after)
    for document in documents:
        tokens = tokenizer(document, add_special_tokens=False, verbose=False)["input_ids"]
        yield from (torch.tensor([before + tokens[at : at + room] + after]) for at in range(0, len(tokens), room))


def lines_of(hosts):
    return [json.loads(line)["text"] for line in (hosts / "lines.jsonl").read_text("utf-8").splitlines()]


@torch.no_grad()
def logits_with(model, module, edit, tokens):
    with module.register_forward_hook(lambda _, __, output: edit(output)):
        return model(tokens).logits[0, :-1].double().log_softmax(-1)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_padded_batches_give_the_rows_that_each_sequence_has_alone(hosts, name):
    stream = sn.interpret.activations(hosts / name, hosts / "lines.jsonl", "0,1", context=32)
    model = transformers.AutoModel.from_pretrained(hosts / name)
    with torch.no_grad():
        alone = [model(each, output_hidden_states=True) for each in windows(hosts / name, lines_of(hosts), 32)]
    for layer, rows in enumerate(stream.read(list(stream.passages()))):
        np.testing.assert_allclose(rows, torch.cat([each.hidden_states[layer + 1][0] for each in alone]), atol=1e-4)


def test_a_long_text_is_cut_as_if_it_were_tokenized_whole(hosts, monkeypatch):
    monkeypatch.setattr(texts, "_PIECE", 200)
    found = sn.interpret.activations(hosts / "llama", hosts / "book.txt", 0, context=20).passages()
    assert [p.tokens.tolist() for p in found] == [w[0].tolist() for w in windows(hosts / "llama", [TEXT[:12_000]], 20)]


def test_the_host_stops_at_the_last_layer_and_is_left_as_it_was(hosts):
    model = transformers.AutoModelForCausalLM.from_pretrained(hosts / "llama").train()
    calls, block = [], model.model.layers[1]
    model.model.layers[2].register_forward_pre_hook(lambda *_: calls.append("too far"))
    block.mlp.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0][0], output[0])))
    stream = sn.interpret.activations(model, ["A rope is plaited."], ["1.mlp:input", "model.layers.1.mlp", "1.heads"])
    into, out, heads = stream.read(list(stream.passages()))
    np.testing.assert_array_equal([into, out], torch.stack(calls[-1]))
    assert "too far" not in calls
    assert [point.layer for point in stream.hookpoints] == ["1.mlp:input", "1.mlp", "1.heads"]
    assert heads.shape == out.shape
    assert model.training
    assert not block.self_attn.o_proj._forward_pre_hooks


@pytest.fixture(scope="module")
def runs(hosts):
    for name in ("gpt2", "llama"):
        flags = ["--host", hosts / name, "--layer", "0,1", "--context", 32, "--out", hosts / f"{name}-run", *SMALL]
        assert run(list(map(str, ["train", hosts / "book.txt", *flags]))) == 0
    return hosts


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_evaluate_agrees_with_a_plain_hook(runs, sennit, tmp_path, name):
    sennit("evaluate", runs / f"{name}-run/1", runs / "lines.jsonl", "--out", tmp_path / "figures.json")
    sae, model = (
        sn.load(runs / f"{name}-run/1/model.safetensors"),
        transformers.AutoModelForCausalLM.from_pretrained(runs / name),
    )
    block = model.get_submodule("transformer.h.1" if name == "gpt2" else "model.layers.1")
    sequences, seen = list(windows(runs / name, lines_of(runs), 32)), []

    def predictions(edit):
        return torch.cat([logits_with(model, block, edit, tokens) for tokens in sequences])

    found = {"own": predictions(lambda x: seen.append(x[0]))}
    rows = torch.cat(seen)
    found["spliced"] = predictions(lambda x: torch.tensor(np.array(sae(x.numpy()))))
    found["zero"], found["mean"] = predictions(torch.zeros_like), predictions(lambda x: rows.mean(0).expand_as(x))
    following = torch.cat([tokens[0, 1:] for tokens in sequences])
    expected = {f"ce_{key}": torch.nn.functional.nll_loss(value, following).item() for key, value in found.items()}
    expected["ce_recovered"] = (expected["ce_zero"] - expected["ce_spliced"]) / (
        expected["ce_zero"] - expected["ce_own"]
    )
    expected["kl"] = (found["own"].exp() * (found["own"] - found["spliced"])).sum(1).mean().item()
    rows, active = rows.numpy(), np.asarray(sae.encode(rows.numpy())) > 0
    expected["variance_explained"] = 1 - np.square(sae(rows) - rows).sum() / np.square(rows - rows.mean(0)).sum()
    expected |= {
        "l0": active.sum(1).mean(),
        "dead_fraction": 1 - active.any(0).mean(),
        "tokens": len(rows),
        "outliers": 0,
    }
    assert json.loads((tmp_path / "figures.json").read_text()) == pytest.approx(expected, abs=1e-3)


def test_attach_splices_steers_and_ablates_and_then_lets_go(runs):
    model = transformers.AutoModelForCausalLM.from_pretrained(runs / "gpt2")
    sae, tokens = sn.load(runs / "gpt2-run/0/model.safetensors"), next(windows(runs / "gpt2", [TEXT], 32))

    def entering_the_next_block(**options):
        seen = []
        with model.transformer.h[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            if options:
                with sn.interpret.attach(model, **options):
                    model(tokens)
            else:
                model(tokens)
        return seen[0][0].detach().numpy()

    rows = entering_the_next_block()
    codes = np.asarray(sae.encode(rows))
    unit = int((codes > 0).sum(0).argmax())
    atom, own = np.asarray(sae.atoms[unit]), codes[:, [unit]]
    np.testing.assert_allclose(entering_the_next_block(run=runs / "gpt2-run/0"), sae(rows), atol=1e-4)
    np.testing.assert_allclose(entering_the_next_block(run=sae, unit=unit, strength=0), rows - own * atom, atol=1e-4)
    steered = entering_the_next_block(run=sae, unit=unit, strength=3)
    np.testing.assert_allclose(steered, rows + (3 * float(sae.peaks.value[unit]) - own) * atom, atol=1e-4)
    assert own.max() <= 1.2 * float(sae.peaks.value[unit]) < 5 * own.max()
    np.testing.assert_array_equal(entering_the_next_block(), rows)


def test_several_layers_resume_with_no_other_flag(runs, sennit):
    assert "from step 30" in sennit("train", "--out", runs / "llama-run", "--resume", "--steps", 40)
    assert [json.loads((runs / f"llama-run/{n}/metrics.json").read_text())["steps"] for n in "01"] == [40, 40]
    assert "holds several runs. Name one" in sennit("evaluate", runs / "llama-run", runs / "book.txt", status=1)


def test_validation_text_in_the_folder_of_the_data_is_not_trained_on(runs, sennit, tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/book.txt").write_text(TEXT[:12_000], "utf-8")
    (tmp_path / "texts/held.txt").write_text(TEXT[12_000:16_000], "utf-8")
    flags = ["--host", runs / "gpt2", "--layer", 1, "--validation", tmp_path / "texts/held.txt", *SMALL]
    for data, out in [("texts", "a"), ("texts/book.txt", "b")]:
        sennit("train", tmp_path / data, "--out", tmp_path / out, *flags)
    assert (tmp_path / "a/metrics.json").read_text() == (tmp_path / "b/metrics.json").read_text()
    assert "names all" in sennit("train", tmp_path / "texts/held.txt", "--out", tmp_path / "c", *flags, status=1)


def test_a_start_brings_its_host_and_layer(runs, sennit, tmp_path):
    sennit("train", runs / "book.txt", "--start", runs / "gpt2-run/1", "--out", tmp_path, *SMALL)
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["host"], settings["layer"], settings["context"]) == (str(runs / "gpt2"), "1", 32)


def test_a_capture_needs_no_other_flag_and_bert_has_no_loss(hosts, sennit, tmp_path):
    sennit("capture", hosts / "bert", hosts / "lines.jsonl", "--layer", 1, "--out", tmp_path / "saved")
    sennit("train", tmp_path / "saved", "--out", tmp_path / "run", *SMALL)
    sennit("features", tmp_path / "run", tmp_path / "saved", "--out", tmp_path / "report.html")
    figures = sn.interpret.evaluate(tmp_path / "run", hosts / "lines.jsonl")
    assert set(figures) == {"variance_explained", "l0", "dead_fraction", "outliers", "tokens"}
    assert figures["tokens"] == np.load(tmp_path / "saved/mask.npy").sum()
    assert "does not write text" in sennit("steer", tmp_path / "run", "A rope", "--unit", 0, status=1)


def test_a_vision_model_takes_pictures(hosts, sennit, tmp_path):
    pictures = [Image.fromarray(skimage.data.astronaut()[10 * n :, 5 * n :][:40, :50]) for n in range(40)]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number:02}.png")
    stream = sn.interpret.activations(hosts / "vit", tmp_path, 1)
    pixels = transformers.AutoImageProcessor.from_pretrained(hosts / "vit")(pictures, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(hosts / "vit")(**pixels, output_hidden_states=True)
    np.testing.assert_allclose(
        stream.read(list(stream.passages()))[0], expected.hidden_states[2].flatten(0, 1), atol=1e-4
    )
    assert "KL" not in sennit(
        "train", tmp_path, "--host", hosts / "vit", "--layer", 1, "--out", tmp_path / "run", *SMALL
    )
    assert "On 680 " in sennit("features", tmp_path / "run", tmp_path, "--out", tmp_path / "report.html")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train book.txt --host gpt2 --layer 3 --out x", "has no layer '3'. Its layers are 0 to 2; their parts"),
        ("train book.txt --host gpt2 --out x", "Say which --layer"),
        ("train book.txt --host gpt2 --layer 1,h.1 --out x", "each once"),
        ("train book.txt --host gpt2 --layer wpe --out x", "not one row for each token"),
        ("train book.txt --host gpt2 --layer 1 --context 65 --out x", "--context must be from 2 to 64"),
        ("train book.txt --host . --layer 1 --out x", "cannot be loaded"),
        ("train book.txt --host ./no/such/model --layer 1 --out x", "The host ./no/such/model cannot be loaded"),
        ("train book.txt --host vit --layer 1 --out x", "takes pictures"),
        ("train short.txt --host gpt2 --layer 1 --out x", "short.txt is too short"),
        ("evaluate gpt2-run/0 book.txt --layer 0.mlp.c_fc", "has a width of 64, but the autoencoder takes 16"),
        ("steer gpt2-run/0 rope --unit 1 --layer 0.mlp.c_fc", "has a width of 64, but the autoencoder takes 16"),
    ],
)
def test_bad_input_gets_one_line(runs, sennit, monkeypatch, command, message):
    monkeypatch.chdir(runs)
    Path("short.txt").write_text("A rope.")
    printed = sennit(*command.split(), status=1)
    assert message in printed
    assert printed.count("\n") == 1


def test_a_models_own_code_is_not_run(hosts, sennit, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    printed = sennit("capture", tmp_path, hosts / "book.txt", "--layer", 0, "--out", tmp_path / "x", status=1)
    assert "only if you pass --trust-remote-code" in printed
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::UserWarning:sae_lens")
def test_the_whole_job_on_distilgpt2(sennit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "distilbert/distilgpt2"
    Path("book.txt").write_text(TEXT[:50_000], "utf-8")
    Path("other.txt").write_text(TEXT[60_000:62_000], "utf-8")
    printed = sennit("train", "book.txt", "--host", name, "--layer", 3, "--out", "run", "--atoms", 1024, "--steps", 100)
    assert "the KL is" in printed.splitlines()[-1]
    sennit("features", "run", "other.txt", "--out", "report.html")
    plain, steered = sennit("steer", "run", "The rope", "--unit", 42, "--strength", 6, "--length", 8).splitlines()[1::2]
    assert plain != steered
    sennit("export", "run", "--out", "sae")
    figures = sn.interpret.evaluate("sae", "other.txt")

    manual = (Path(__file__).parents[2] / "docs/language-models.md").read_text("utf-8")
    Path("book.txt").write_text(TEXT[:8000], "utf-8")
    exec(re.search(r"```py\n(.*?)```", manual, re.DOTALL)[1], {})

    sae_lens = pytest.importorskip("sae_lens")
    sae = sae_lens.SAE.load_from_disk("sae")
    host = sae_lens.SAETransformerBridge.boot_transformers(sae.cfg.metadata.model_name, device="cpu")
    sequences = list(windows(name, [TEXT[60_000:62_000]], 128))

    def loss(run, sequences):
        with torch.no_grad():
            return sum(run(each).item() * (each.numel() - 1) for each in sequences) / sum(
                s.numel() - 1 for s in sequences
            )

    def hooked(tokens):
        return host.run_with_saes(tokens, saes=[sae], return_type="loss")

    def sparing(tokens):
        hook = sae.cfg.metadata.hook_name, lambda x, hook: torch.cat([x[:, :1], sae(x[:, 1:])], 1)
        return host.run_with_hooks(tokens, fwd_hooks=[hook], return_type="loss")

    assert loss(hooked, sequences) == pytest.approx(figures["ce_spliced"], abs=1e-3)
    after_bos = [torch.cat([torch.tensor([[50256]]), each[:, :-1]], 1) for each in sequences]
    for each in (sequences, after_bos):
        assert loss(hooked, each) == pytest.approx(loss(sparing, each), abs=0.05)
