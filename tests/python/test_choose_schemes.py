"""choose_schemes."""

import copy

import pytest
import torch
from tiny_models import mixture, tiny
from torch import nn

from nibblemm.torch import choose_schemes, quantize_model
from nibblemm.torch._budget import Option, spend, without_slow

WIDTH = 128


class Branches(nn.Module):
    """Alike, but for how much of each reaches the output."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict(
            {n: nn.Linear(WIDTH, WIDTH) for n in ("faint[0]", "loud", "unused")}
        )

    def forward(self, x):
        return self.layers["faint[0]"](x) / 100 + self.layers["loud"](x.flip(-1))


def mean_bits(model, names):
    state, weights = model.state_dict(), sum(model.get_submodule(n).weight.numel() for n in names)
    stored = [t for key, t in state.items() if key.rpartition(".")[2] not in ("weight", "bias")]
    return 8 * sum(t.nbytes for t in stored) / weights


def test_bits_go_where_the_output_gains(device):
    dense, samples = Branches(), [torch.randn(400, WIDTH)]
    schemes = choose_schemes(dense, samples, bits=5, device=device)
    assert all(p.grad is None and p.requires_grad and p.is_cpu for p in dense.parameters())
    mixed, even = copy.deepcopy(dense), copy.deepcopy(dense)
    chosen = quantize_model(mixed, schemes, calibration=samples).quantized
    assert (chosen["layers.loud"], chosen["layers.unused"]) == ("w8a16", "w2a16-g64-zp")
    assert 4 < mean_bits(mixed, chosen) <= 5
    quantize_model(even, "nf4-g32", calibration=samples)
    x = torch.randn(100, WIDTH)
    assert mixed(x).dist(dense(x)) < even(x).dist(dense(x)) / 4


def test_layers_that_a_server_joins_get_one_scheme():
    model = tiny("llama").requires_grad_(False)
    schemes = choose_schemes(model, torch.randint(50, (8, 32)).split(4), bits=5.5)
    assert len(set(schemes.values())) > 1
    for block in range(2):
        for names in ("self_attn.q self_attn.k self_attn.v", "mlp.gate mlp.up"):
            assert len({schemes[f"model.layers.{block}.{n}_proj"] for n in names.split()}) == 1


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_experts_take_part_and_a_filter_counts(kind):
    model, samples = mixture(kind), [torch.randint(50, (8, 32))]
    options = {"schemes": ["w3a16", "W8A16"], "filter": lambda name, _: name != "lm_head"}
    schemes = choose_schemes(model, samples, 8, **options)
    assert quantize_model(model, schemes).quantized == schemes
    assert "lm_head" not in schemes
    assert "w8a16" in {scheme for name, scheme in schemes.items() if ".experts." in name}


def test_many_rows_get_integer_products():
    model, samples = nn.Sequential(nn.Linear(1024, 1024)), [torch.randn(64, 1024)]
    options = {"bits": 8.1, "schemes": ["w8a16", "w8a8"]}
    assert choose_schemes(model, samples, **options) == {"0": "w8a16"}
    assert choose_schemes(model, samples, rows=4096, **options) == {"0": "w8a8"}


def test_a_slow_scheme_stays_where_the_fast_one_is_too_large():
    slow, fast = Option("slow", 3, 10, 30, microseconds=2), Option("fast", 4, 10, 40, 0, 1)
    assert without_slow([slow, fast], 3.5) == [slow, fast]
    assert without_slow([slow, fast], 4) == [fast]


def test_a_step_that_does_not_fit_leaves_its_bits_to_others():
    large = [Option("a", 2, 10, 20, 100), Option("b", 8, 10, 80, 0)]
    small = [Option("c", 2, 2, 4, 1), Option("d", 8, 2, 16, 0)]
    assert [option.scheme for option in spend([large, small], 4)] == ["a", "d"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2}, "bits is 2, but the smallest schemes take 2.625"),
        ({"bits": float("nan")}, "above 0"),
        ({"rows": 0}, "positive number of rows"),
        ({"schemes": "nf4"}, "a list of at least one"),
        ({"schemes": ["nf5"]}, "nf5"),
        ({"samples": []}, "no samples"),
        ({"samples": [torch.full((4, WIDTH), torch.inf)]}, "not finite"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        choose_schemes(Branches(), **{"samples": [torch.randn(4, WIDTH)]} | options)
