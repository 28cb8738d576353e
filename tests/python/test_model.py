import copy
import gc
import weakref

import pytest
import torch
from oracle import assert_same_weight, dequantized_twin, relative_error
from torch import nn

import nibblemm as nm
from nibblemm.torch import Linear, load_model, quantize_model, save_model


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Model(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        self.mlp = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 64, bias=False))
        self.twin, self.other_twin, self.scaled = (
            nn.Linear(64, 64),
            nn.Linear(64, 64),
            Scaled(64, 64),
        )
        self.other_twin.weight = self.twin.weight
        self.norm = nn.BatchNorm1d(64)
        self.experts = nn.Parameter(torch.randn(2, 4, 4))
        self.head = nn.Linear(64, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(
            self.norm(self.scaled(self.other_twin(self.twin(self.mlp(self.embed(ids))))))
        )


IDS = torch.arange(6)


def test_the_report_says_what_was_left_and_why():
    model = Model()
    report = quantize_model(model, "W4A8-H64")
    assert report.quantized == {
        "mlp.0": "w4a8-h64",
        "mlp.2": "w4a8-h32",
        "twin": "w4a8-h64",
        "other_twin": "w4a8-h64",
    }
    assert report.left == {
        "experts": "a 3-D parameter, as of experts that transformers does not list",
        "embed.weight": "a parameter of Embedding, which is not a linear layer",
        "scaled": "Scaled has a forward of its own",
        "head": "tied to embed.weight",
    }
    assert report.bytes_after < report.bytes_before
    assert "quantized 3 (w4a8-h64): mlp.0, twin, ..." in str(report)
    assert model.twin.packed is model.other_twin.packed
    assert model.head.weight is model.embed.weight
    assert quantize_model(model, "w8a8").left["twin"] == "already quantized"


@pytest.mark.parametrize("scheme", ["nf4-g32", "lut3-g32", "w8a8", "mxfp4", "nvfp4"])
def test_the_model_computes_with_its_dequantized_weights(scheme):
    dense = Model().eval()
    model = copy.deepcopy(dense)
    quantize_model(model, scheme, search=True)
    assert relative_error(model(IDS), dequantized_twin(dense, model)(IDS)) < 1e-5


def test_patterns_and_a_filter():
    schemes = {"mlp.0": None, "mlp.*": "nf4", "twin": "w8a8", "*": "w4a8"}
    report = quantize_model(Model(), schemes)
    assert report.quantized == {"mlp.2": "nf4"}
    assert report.left["mlp.0"] == "not selected"
    assert report.left["twin"] == "tied to other_twin.weight"
    report = quantize_model(Model(7), "w4a4-h64", filter=lambda _, layer: layer.in_features == 7)
    assert report.quantized == {"mlp.2": "w4a4"}


def test_each_dense_weight_is_freed_before_the_next_layer():
    alive = []

    class Watched(nn.Sequential):
        def __setattr__(self, name, value):
            if isinstance(value, Linear):
                alive.append(sum(ref() is not None for ref in references))
            super().__setattr__(name, value)

    model = Watched(*(nn.Linear(8, 8) for _ in range(3)))
    references = [weakref.ref(layer.weight) for layer in model]
    gc.disable()
    try:
        quantize_model(model, "w8a8")
    finally:
        gc.enable()
    assert alive == [3, 2, 1]


def test_progress_shows_only_when_asked_or_on_a_terminal(capsys):
    quantize_model(Model(), "w8a8")
    assert capsys.readouterr() == ("", "")
    quantize_model(Model(), "w8a8", progress=True)
    assert capsys.readouterr().err.endswith("quantized 3 of 3 layers\n")


def test_hooks_and_shared_modules_survive():
    block, calls = nn.Sequential(nn.Linear(8, 8)), []
    handle = block[0].register_forward_hook(lambda layer, *_: calls.append(type(layer)))
    model = nn.Sequential(block, block)
    quantize_model(model, "w8a8")
    model(torch.ones(8))
    handle.remove()
    model(torch.ones(8))
    assert calls == [Linear, Linear]


def test_torchs_own_transformer_layer():
    dense = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    model, x = copy.deepcopy(dense), torch.randn(2, 5, 32)
    assert quantize_model(model, "w4a16").quantized.keys() == {"linear1", "linear2"}
    with torch.no_grad():
        assert relative_error(model(x), dequantized_twin(dense, model)(x)) < 1e-5


def test_a_refusal_changes_nothing():
    model = Model()
    model.twin.weight.data[3, 4] = torch.inf
    for scheme, message in [
        ("w8a8", "twin.*not finite"),
        ({"mlp.0": "w8a8", "twin": "w5a8"}, "w5a8"),
        ({"mlp.0": "w8a8", "mpl.2": "w4a8"}, "mpl.2"),
    ]:
        with pytest.raises(ValueError, match=message):
            quantize_model(model, scheme)
    assert not any(isinstance(module, Linear) for module in model.modules())
    with pytest.raises(TypeError, match="from_dense"):
        quantize_model(model.twin, "w8a8")


@pytest.fixture
def saved(tmp_path):
    model = Model()
    model(IDS)  # moves the norm's buffers
    quantize_model(model.eval(), "w8a8")
    save_model(model, tmp_path / "model.safetensors")
    return model, tmp_path / "model.safetensors"


@pytest.mark.parametrize("start", ["dense", "quantized", "meta"])
def test_load_model(device, saved, start):
    model, path = saved
    with torch.device("meta" if start == "meta" else device):
        fresh = Model().eval()
    if start == "quantized":
        quantize_model(fresh, "w8a8")
    assert load_model(fresh, path, device if start == "meta" else None) is fresh
    assert torch.equal(fresh(IDS.to(device)), model.to(device)(IDS.to(device)))
    assert fresh.head.weight is fresh.embed.weight
    assert fresh.twin.packed is fresh.other_twin.packed
    assert fresh.embed.weight.requires_grad


def test_load_reads_a_models_weights(saved):
    model, path = saved
    weights = nm.load(path, torch.device("cpu"))
    assert weights.keys() == {"mlp.0.weight", "mlp.2.weight", "twin.weight"}
    assert_same_weight(weights["twin.weight"], model.twin.weight)


def test_a_file_that_does_not_fit_changes_nothing(saved):
    longer, shorter, other_scheme = Model(), Model(), Model()
    longer.extra = nn.Linear(2, 2)
    del shorter.norm
    quantize_model(other_scheme, "nf4")
    with torch.device("meta"):
        hollow = Model()
        hollow.register_buffer("angles", torch.ones(2), persistent=False)
    for model, message in [
        (longer, "lacks extra.bias"),
        (shorter, "no norm.bias"),
        (Model(width=32), r"mlp.0.weight is \(96, 64\)"),
        (other_scheme, "w8a8 in the file, but nf4"),
        (hollow, "angles"),
    ]:
        before = dict(model.named_modules())
        with pytest.raises(ValueError, match=message):
            load_model(model, saved[1])
        assert dict(model.named_modules()) == before
