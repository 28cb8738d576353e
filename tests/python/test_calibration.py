"""quantize_model's `calibration`."""

import copy
import threading

import pytest
import torch
from tiny_models import IDS, MIXTURES, mixture, tiny
from torch import nn

from nibblemm.torch import Linear, _lockstep, _quantize, _refit, quantize_model
from nibblemm.torch._blocks import places_by_block
from nibblemm.torch._samples import inferring
from nibblemm.torch._stages import trace_stages

WIDTH, SCHEME = 64, "w3a16-g32"


def batches(count=4, rows=128):
    mixing = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    return [torch.randn(rows, WIDTH) / torch.arange(1, WIDTH + 1) @ mixing for _ in range(count)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.dropout = nn.Dropout(0.5)

    def forward(self, x, *, gain):
        x *= gain  # in place
        return x + self.dropout(self.down(input=self.gate(x).tanh() * self.up(x))), None


class Net(nn.Module):
    """With a skip connection, a block that runs twice, and a layer that only some batches reach."""

    def __init__(self):
        super().__init__()
        self.head, self.unused, self.rare = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, gain=1.1):
        outputs = [x + 0]
        for block in (*self.blocks, self.blocks[0]):
            outputs.append(block(outputs[-1] + 0, gain=gain)[0])
        y = outputs[-1] + outputs[1]
        return self.head(self.rare(y) if len(x) < WIDTH else y)


def error(model, dense, x):
    with torch.no_grad():
        return float((model.eval()(x) - dense.eval()(x)).norm() / dense(x).norm())


def quantized(dense, scheme=SCHEME, **options):
    model = copy.deepcopy(dense)
    return model, quantize_model(model, scheme, **options)


def test_any_model_gains_and_is_left_as_it_was():
    dense, threads = Net(), threading.active_count()
    model, report = quantized(dense, calibration=[*batches(), *batches(1, 9)])
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert threading.active_count() == threads
    assert (
        report.poorly_calibrated.items()
        >= {
            "unused": "the samples never reach it",
            "rare": "it saw fewer tokens than its K",
        }.items()
    )
    assert report.errors.keys() == report.quantized.keys() - {"unused"}
    assert "poorly calibrated 1 (the samples never reach it): unused" in str(report)
    (x,) = batches(1)
    assert error(model, dense, x) < error(quantized(dense)[0], dense, x) / 2


def test_the_reported_error_is_that_of_the_outputs():
    dense, given = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)), batches()
    model, report = quantized(dense, calibration=given)
    assert report.errors["0"] == pytest.approx(error(model, dense, torch.cat(given)), rel=1e-3)


def test_every_form_of_samples_gives_the_same_weights():
    dense, given = Net().eval(), batches()
    forms = [given, ((x, 1.1) for x in given), [{"x": x} for x in given]]
    models = [quantized(dense, calibration=form)[0] for form in forms]
    quantize_model(dense, SCHEME, calibration=lambda: [dense(x.clone()).zero_() for x in given])
    assert all(error(model, dense, given[0]) == 0 for model in models)


def test_blocks_visit_the_device_and_come_back(device):
    dense = Net()
    model, _ = quantized(dense, calibration=batches(), device=device)
    assert all(parameter.device.type == "cpu" for parameter in model.parameters())
    (x,) = batches(1)
    assert error(model, dense, x) < error(quantized(dense)[0], dense, x) / 2


def test_inference_mode_changes_nothing():
    dense, given = Net().eval(), batches()
    wanted, model = quantized(dense, calibration=given)[0], copy.deepcopy(dense)
    with torch.inference_mode():
        quantize_model(model, SCHEME, calibration=[x + 0 for x in given])
    assert error(model, wanted, given[0]) == 0


def test_poor_inputs_are_named():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    (x,) = batches(1)
    for given, note in [
        (x * (torch.arange(WIDTH) > 0), "only zeros"),
        (x[:8].repeat(20, 1), "singular"),
        (x * torch.inf, "not finite"),
    ]:
        assert note in quantized(model, calibration=[given])[1].poorly_calibrated["0"]


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "no samples"),
        ([torch.zeros(2, WIDTH), torch.full((2, WIDTH), torch.nan)], "sample 1 holds NaN"),
        (torch.zeros(2, WIDTH), "must be a list of batches"),
        (lambda: None, "never called the model"),
        ([torch.zeros(2, WIDTH), torch.zeros(2, 3)], "size|shapes"),
        ([torch.zeros(2, WIDTH), {"y": 1}], "unexpected keyword"),
    ],
)
def test_bad_samples_change_nothing(calibration, message):
    model, threads = Net(), threading.active_count()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        quantize_model(model, SCHEME, calibration=calibration)
    assert not any(isinstance(m, Linear) or "forward" in vars(m) for m in model.modules())
    assert threading.active_count() == threads


def logits_error(model, dense, ids, **more):
    with torch.no_grad():
        found, wanted = (each(ids, **more).logits for each in (model, dense))
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("kind", ["llama", "gpt2", *MIXTURES])
def test_transformers_models_and_their_experts(kind):
    with torch.no_grad():
        dense = mixture(kind)
    ids = torch.randint(12, (8, 32))  # so few tokens make the inputs far from white
    model, report = quantized(dense, calibration=ids.split(4))
    assert model.config.use_cache
    assert report.errors.keys() == report.quantized.keys()
    assert logits_error(model, dense, ids) < 0.75 * logits_error(quantized(dense)[0], dense, ids)


def test_an_expert_that_no_token_picks_is_named():
    with torch.no_grad():
        dense = mixture("mixtral")
    _, report = quantized(dense, calibration=[torch.tensor([[5]])])
    missed = [name for name, note in report.poorly_calibrated.items() if "never" in note]
    config = dense.config
    assert len(missed) == 2 * config.num_hidden_layers * (config.num_local_experts - 2)
    assert all(".experts." in name and name.endswith("]") for name in missed)


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH), gain

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


def stages_of(model, *arguments):
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    with inferring(model):
        return trace_stages(model, places_by_block(model, layers), lambda: model(*arguments), None)


def test_only_a_layer_that_is_added_to_the_output_mends_the_residual():
    found = stages_of(nn.Sequential(Residual(1), Residual(-1), Residual(0.8)), *batches(1))
    assert [[stage.is_last_term for stage in stages] for stages in found.values()] == [
        [False, True],
        [False, False],
        [False, False],
    ]


def test_a_block_that_runs_twice_is_not_refitted():
    found = stages_of(Net(), *batches(1))
    assert found["blocks.0"] == []
    assert found["blocks.1"] == [
        (["blocks.1.gate", "blocks.1.up"], False),
        (["blocks.1.down"], True),
    ]


@pytest.mark.parametrize("gain", [1, -1])
def test_later_layers_mend_the_errors_of_earlier_ones(gain, monkeypatch):
    dense, given = nn.Sequential(*(Residual(gain) for _ in range(3))), batches(8)
    schemes = {"0.*": "w2a16", "*": "w8a16"}
    mended = quantized(dense, schemes, calibration=given)[0]
    monkeypatch.setattr(_quantize, "_suits_refit", lambda *_: False)
    (x,) = batches(1)
    plain = error(quantized(dense, schemes, calibration=given)[0], dense, x)
    assert error(mended, dense, x) < (0.9 if gain == 1 else 0.99) * plain


def test_dense_inputs_that_are_not_kept_are_computed_again(monkeypatch):
    dense, ids = tiny("gpt2"), torch.randint(50, (8, 64))
    kept = quantized(dense, calibration=ids.split(2))[0]
    monkeypatch.setattr(_refit, "_KEPT_BYTES", 50_000)
    assert logits_error(quantized(dense, calibration=ids.split(2))[0], kept, ids) < 1e-3


def test_rows_that_come_in_another_order_teach_nothing():
    class Shuffle(nn.Module):
        def forward(self, x):
            return x[torch.randperm(len(x))]

    dense = nn.Sequential(Shuffle(), Residual(1))
    model = quantized(dense, "w8a16", calibration=[torch.randn(1000, WIDTH)])[0]
    assert error(model[1], dense[1], torch.randn(100, WIDTH)) < 0.005


def test_a_function_may_generate_with_a_cache():
    dense, ids = tiny("llama"), torch.randint(1, 12, (8, 16))
    model = copy.deepcopy(dense)
    quantize_model(model, SCHEME, calibration=lambda: model.generate(ids, max_new_tokens=4))
    assert logits_error(model, dense, ids) < 0.75 * logits_error(quantized(dense)[0], dense, ids)


def test_a_cache_cannot_follow_the_blocks():
    model = tiny("llama")
    with pytest.raises(ValueError, match="Give the generated tokens as batches"):
        quantize_model(
            model, SCHEME, calibration=lambda: model.generate(IDS, max_new_tokens=1), device="meta"
        )


def test_what_a_block_adds_to_a_list_is_kept(device):
    class Skipping(Residual):
        def forward(self, x, skips):
            skips.append(super().forward(x))

    class Chain(nn.ModuleList):
        def forward(self, x):
            skips = [x]
            for i, block in enumerate(self):
                block(skips[i], skips)
            return skips[-1]

    _, report = quantized(
        Chain([Skipping(1), Skipping(1), Skipping(1)]), calibration=batches(), device=device
    )
    assert report.errors.keys() == report.quantized.keys()


def test_the_same_rows_in_many_calls_are_only_singular():
    model = nn.Sequential(nn.Linear(1024, 8))
    report = quantize_model(model, SCHEME, calibration=[torch.randn(64, 1024)] * 300)
    assert "singular" in report.poorly_calibrated["0"]
    assert report.errors["0"] < 0.2


def test_many_samples_share_out_the_cpus_threads(monkeypatch):
    monkeypatch.setattr(_lockstep, "_MOST_THREADS", 4)
    model, counts, own = nn.Sequential(nn.Linear(WIDTH, WIDTH)), [], torch.get_num_threads()
    model.register_forward_pre_hook(lambda *_: counts.append(torch.get_num_threads()))
    quantize_model(model, SCHEME, calibration=batches())
    assert (set(counts[1:]), torch.get_num_threads()) == ({1}, own)
