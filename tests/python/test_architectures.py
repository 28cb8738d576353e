"""Every way in and out, on tiny models. `--all-architectures` takes all that are installed."""

import copy
import weakref

import pytest
import torch
from architectures import diffusers_names, run, tiny_model, transformers_names
from oracle import dequantized_twin, relative_error
from packaging.version import Version

import nibblemm as nm
from nibblemm.torch import Linear, dequantize_model, fuse, load_model, quantize_model, save_model

SCHEME = "w8a16-g32"
# Most of these read a layer's weight themselves, tie layers, or rename tensors as they load.
SAMPLE = {
    "transformers": "bloom falcon gpt2 jamba llava mamba mask2former mistral_large4_text "
    "neomme rwkv swinv2 t5 wavlm whisper",
    "diffusers": "FluxTransformer2DModel SD3Transformer2DModel WanTransformer3DModel",
}
NOT_IN_OLD_TRANSFORMERS = {
    "mask2former": "its dense model reads unset memory once it is reloaded",
    "mistral_large4_text": "it lacks this model",
}


def pytest_generate_tests(metafunc):
    names = {library: sample.split() for library, sample in SAMPLE.items()}
    if metafunc.config.getoption("all_architectures"):
        names = {"transformers": transformers_names(), "diffusers": diffusers_names()}
    cases = [(library, name) for library in names for name in names[library]]
    metafunc.parametrize(("library", "name"), cases)


def formats(model):
    return {n: w.scheme for n, w in model.named_parameters() if isinstance(w, nm.Weight)}


def rounding_noise(model, inputs):
    """How far the last bit of each product moves the output. Some random models amplify it."""

    def jitter(_layer, _inputs, y):
        return y * (1 + 2**-23 * torch.arange(y.shape[-1]).cos().sign())

    noisy = copy.deepcopy(model)
    for layer in noisy.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(jitter)
    return relative_error(run(noisy, inputs), run(model, inputs))


def assert_alike(got, wanted, inputs):
    ours, theirs = (dict(m.named_parameters(remove_duplicate=False)) for m in (got, wanted))
    for name, module in got.named_modules():
        if isinstance(module, Linear):
            dense = theirs[f"{name}.weight"]
            is_conv1d = not isinstance(wanted.get_submodule(name), torch.nn.Linear)
            assert torch.equal(ours[f"{name}.weight"], dense.T if is_conv1d else dense), name
    for name in formats(got):
        assert ours[name].ndim == 2 or torch.equal(ours[name], theirs[name]), name
    if inputs is not None:
        error = relative_error(run(got, inputs), run(wanted, inputs))
        assert error < 1e-4 or error < 4 * rounding_noise(wanted, inputs)


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options).eval()


def check_in_float16(kind, folder, inputs, exact):
    """Models keep some layers in fp32, and cast their inputs to the dtype of a weight."""
    halved = {
        k: v.half() if torch.is_tensor(v) and v.is_floating_point() else v
        for k, v in inputs.items()
    }
    dense = kind.from_pretrained(folder / "dense", dtype=torch.float16)
    model = kind.from_pretrained(folder / "quantized", dtype=torch.float16)
    try:
        dense_error = relative_error(run(dequantized_twin(dense, model), halved), exact)
    except (RuntimeError, ValueError, AssertionError):  # it does not run in fp16, or overflows
        return
    assert relative_error(run(model, halved), exact) < max(4 * dense_error, 2**-8)


@torch.no_grad()
def test_an_architecture(library, name, tmp_path, record_property):
    version = pytest.importorskip(library).__version__
    if name in NOT_IN_OLD_TRANSFORMERS and Version(version) < Version("5.27"):
        pytest.skip(f"transformers {version}: {NOT_IN_OLD_TRANSFORMERS[name]}")
    config = pytest.importorskip(f"nibblemm.torch.{library}").NibblemmConfig(SCHEME)
    try:
        dense, inputs = tiny_model(library, name)
    except LookupError as error:
        assert name not in SAMPLE[library].split(), error
        pytest.skip(str(error))
    assert inputs is not None or name not in SAMPLE[library].split()
    record_property("runs", inputs is not None)
    model = copy.deepcopy(dense)
    before = {name: weakref.ref(m) for name, m in model.named_modules(remove_duplicate=False)}
    quantized = quantize_model(model, SCHEME).quantized
    assert [name for name in before if name in quantized and before[name]()] == [], (
        "the model still holds these"
    )
    twin = dequantized_twin(dense, model)
    assert_alike(model, twin, inputs)

    save_model(model, tmp_path / "whole.safetensors")
    assert_alike(load_model(copy.deepcopy(dense), tmp_path / "whole.safetensors"), twin, inputs)
    assert_alike(dequantize_model(copy.deepcopy(model)), twin, inputs)

    try:
        again = reloaded(dense, tmp_path / "dense")
        assert inputs is None or relative_error(run(again, inputs), run(dense, inputs)) < 1e-4
    except Exception as error:
        assert name not in SAMPLE[library].split(), error
        pytest.skip(f"the dense model does not reload: {error!r:.100}")
    loaded = reloaded(model, tmp_path / "quantized")
    assert formats(loaded) == formats(model)
    assert_alike(loaded, twin, inputs)

    try:
        loaded = type(dense).from_pretrained(tmp_path / "dense", quantization_config=config)
    except ValueError as error:
        assert "no layer" in str(error) and len(formats(model)) <= 1, error
        return
    assert_alike(loaded, dequantized_twin(again, loaded), inputs)
    assert_alike(reloaded(loaded, tmp_path / "again"), loaded, inputs)
    if inputs is not None:
        check_in_float16(type(dense), tmp_path, inputs, run(twin, inputs))


def runnable(library, name):
    pytest.importorskip(library)
    try:
        dense, inputs = tiny_model(library, name)
    except LookupError as error:
        pytest.skip(str(error))
    if inputs is None:
        pytest.skip("no generated input suits it")
    return dense, inputs


@torch.no_grad()
def test_calibrating_an_architecture(library, name):
    dense, inputs = runnable(library, name)
    nearest, model = copy.deepcopy(dense), copy.deepcopy(dense)
    quantize_model(nearest, SCHEME)
    quantize_model(model, SCHEME, calibration=lambda: run(model, inputs))
    assert formats(model) == formats(nearest)
    wanted = run(dense, inputs)
    errors = [relative_error(run(each, inputs), wanted) for each in (model, nearest)]
    assert errors[0] <= 2 * errors[1]


@torch.no_grad()
def test_fusing_an_architecture(library, name, record_property):
    model, inputs = runnable(library, name)
    dense = copy.deepcopy(model)
    quantize_model(model, SCHEME)
    wanted, state = run(model, inputs), model.state_dict()
    record_property("fused", repr(fuse(model)))
    with torch.inference_mode():
        error = relative_error(run(model, inputs), wanted)
    assert error < 1e-5 or error < 4 * rounding_noise(dense, inputs)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)
