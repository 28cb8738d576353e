"""python -m nibblemm quantize."""

import json
import re
from pathlib import Path

import pytest
import torch
from oracle import run_python
from tiny_models import IDS, from_pretrained, mixture, schemes_of, stacks_of, tiny

import nibblemm as nm
import nibblemm.torch.transformers
from nibblemm._command import main, text
from nibblemm.checkpoints import _compressed_writer, compressed_tensors

WORDS = [f"w{i}" for i in range(49)]
TEXT = "\n".join(" ".join(WORDS[(i * j) % 49] for j in range(20)) for i in range(60))


def tokenizer():
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: i for i, word in enumerate(["<s>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")


def store(model):
    model.save_pretrained("dense")
    tokenizer().save_pretrained("dense")
    return model


@pytest.fixture(autouse=True)
def dense(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT)
    return store(tiny("llama", tie_word_embeddings=True, max_position_embeddings=32))


def quantize(*options, out="out"):
    return main(["quantize", "dense", "--out", out, "--tokens=256", *options])


def files():
    return sorted(path.name for path in Path().iterdir())


def test_it_writes_a_folder_that_loads_and_scores_as_it_says(dense):
    said = run_python("-m", "nibblemm", "quantize", "dense", "--out=a/b", "--text=text")
    model = from_pretrained("a/b")
    assert list(schemes_of(model).values()) == ["nf4-g64"] * 14
    assert Path("a/b/tokenizer.json").is_file()
    tested = text.from_file(dense.config, tokenizer(), TEXT, 8192).tested
    found = [float(number) for number in re.findall(r"perplexity ([\d.]+)", said)]
    wanted = [each(tested, labels=tested).loss.exp().item() for each in (dense, model)]
    assert found == pytest.approx(wanted, abs=0.006)
    assert re.search(r"wrote 0\.1 MB.*KL 0\.0000\n.*KL 0\.00", said, re.DOTALL)


def test_the_models_own_text_and_a_mean_of_bits():
    assert quantize("--bits=5.5") == quantize("--bits=5.5", out="again") == 0
    assert len(set(schemes_of(from_pretrained("out")).values())) > 1
    for name in ("model.safetensors", "generation_config.json"):
        assert Path("out", name).read_bytes() == Path("again", name).read_bytes()
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"] == 0


@pytest.mark.parametrize("words", [62, 200, 1200])
def test_no_token_is_both_calibrated_and_tested_on(dense, words):
    given = " ".join(TEXT.split()[:words])
    samples, tested = text.from_file(dense.config, tokenizer(), given, 256)
    windows = torch.cat([samples, tested])
    assert len(samples) >= len(tested) > 0 == windows[:, 0].max()
    ids = windows[:, 1:].flatten().tolist()
    assert ids == tokenizer()(given).input_ids[1 : len(ids) + 1]


def test_a_file_from_windows_gives_the_same():
    Path("windows").write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert text.read_start(Path("windows"), 256) == TEXT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out=dense"], "exists already"),
        (["--out=text"], "exists already"),
        (["--scheme=w5a5"], "w5a5"),
        (["--bits=1"], "the smallest schemes take"),
        (["--text=missing"], "No such file"),
        (["--text=dense/model.safetensors"], "is not UTF-8"),
        (["--text=dense/generation_config.json"], "it needs at least 62"),
        (["--device=abacus"], "--device abacus"),
        (["--format=compressed-tensors", "--scheme=nf4"], "has no nf4"),
        (["--format=compressed-tensors", "--scheme=w8a8-h64"], "has no w8a8-h64"),
        (["--format=compressed-tensors", "--scheme=w8a8-s24"], "has no w8a8-s24"),
        (["--format=compressed-tensors", "--scheme=nvfp4"], "one scale a tensor"),
        (["--format=compressed-tensors", "--scheme=fp8-b128"], "q_proj: .* but K is 64"),
    ],
)
def test_a_refusal_leaves_nothing(options, message, capsys):
    assert quantize(*options) == 1
    assert re.search(message, capsys.readouterr().err)
    assert files() == ["dense", "text"]


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "llama4_text"])
def test_compressed_tensors_refuses_other_layouts(kind, capsys):
    store(mixture(kind))
    assert quantize("--format=compressed-tensors") == 1
    assert "only weights that are saved as [N, K]" in capsys.readouterr().err


def test_a_quantized_model_is_refused(dense, capsys):
    nibblemm.torch.quantize_model(dense, "w8a8")
    store(dense)
    assert quantize() == 1
    assert "quantized already" in capsys.readouterr().err


def test_the_working_folder_is_not_replaced(monkeypatch, capsys):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    assert quantize(out=".") == 1
    assert "name a new folder inside it" in capsys.readouterr().err


def test_an_interrupted_run_leaves_nothing(monkeypatch):
    def interrupt(*_):
        assert "out" not in files()
        raise KeyboardInterrupt

    monkeypatch.setattr(type(tokenizer()), "save_pretrained", interrupt)
    assert quantize("--text=text") == 130
    assert files() == ["dense", "text"]


SHARED = ["w4a16-g128", "w4a16", "w3a16-g32-zp", "w2a16-g64", "w8a16-zp", "w8a8", "w4a8-g64"]
SHARED += ["w4a4", "fp8", "fp8a16", "fp8a16-g32", "fp8-b128", "mxfp4"]


@pytest.mark.parametrize("scheme", SHARED)
def test_compressed_tensors_decodes_what_we_write(scheme):
    maker = pytest.importorskip("compressed_tensors")
    w = nm.quantize(torch.randn(140, 256 if "-b" in scheme else 192), scheme)
    group = _compressed_writer.describe(w._format) | {"targets": ["Linear"]}
    config, tensors = _compressed_writer.config_of([group], []), _compressed_writer.write(w)
    parsed = maker.QuantizationConfig.model_validate(config).config_groups["group_0"]
    decoder = maker.compressors.BaseCompressor.get_value_from_registry(group["format"])
    assert torch.equal(decoder.decompress(tensors, parsed)["weight"].float(), w.dequantize())
    assert torch.equal(compressed_tensors.read(tensors, config).dequantize(), w.dequantize())


@pytest.mark.parametrize("scheme", ["w4a16-g128", "w4a16-g32-zp", "w8a8", "fp8"])
def test_a_compressed_folder_runs_without_nibblemm(scheme):
    pytest.importorskip("compressed_tensors")
    options = "--text=text", f"--scheme={scheme}"
    assert quantize(*options) == quantize(*options, "--format=compressed-tensors", out="ct") == 0
    theirs, ours = from_pretrained("ct"), from_pretrained("out")
    assert not schemes_of(theirs)
    tolerance = 1e-5 if "a16" in scheme else 0.01
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS).logits, atol=tolerance, rtol=0)


def test_a_compressed_folder_may_mix_schemes():
    pytest.importorskip("compressed_tensors")
    assert quantize("--text=text", "--bits=6", "--format=compressed-tensors") == 0
    theirs, ours = from_pretrained("out"), nibblemm.torch.from_pretrained("out")
    assert len(set(schemes_of(ours).values())) > 1
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS).logits)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_are_written_as_layers(kind):
    store(mixture(kind))
    options = "--text=text", "--scheme=w4a16-g32"
    assert quantize(*options) == quantize(*options, "--format=compressed-tensors", out="ct") == 0
    read, ours = nibblemm.torch.from_pretrained("ct"), from_pretrained("out")
    assert len(stacks_of(read)) == 2
    assert all(torch.equal(read.get_parameter(name), w) for name, w in ours.named_parameters())
