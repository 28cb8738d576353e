import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from oracle import assert_right, assert_same_weight, make_weight, product
from safetensors.torch import load_file
from torch import nn

from nibblemm.torch import Linear


def make_layer(scheme="w4a16-g64", device="cpu", **options):
    return Linear(make_weight(scheme, 70, 192, device, **options), torch.randn(70, device=device))


def test_it_stands_in_for_a_dense_layer(device):
    dense = nn.Linear(192, 70, device=device, dtype=torch.bfloat16).eval()
    layer = Linear.from_dense(dense, "w4a16-g64")
    x = torch.randn(6, 192, device=device, dtype=torch.bfloat16)
    assert repr(layer) == "Linear(in_features=192, out_features=70, bias=True, scheme=w4a16-g64)"
    assert (layer.weight.dtype, layer.weight.device, layer.training) == (x.dtype, device, False)
    assert_right(layer(x), product(x, layer.weight, dense.bias))
    assert torch.equal(nn.functional.linear(x, layer.weight, layer.bias), layer(x))
    with torch.inference_mode():
        assert torch.equal(layer(x), layer(x.clone()))
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(layer(x.float()), layer(x))


def test_the_state_is_the_plain_form(device):
    layer = make_layer("w3a16-g64-zp", device, perm=torch.randperm(192))
    state = layer.state_dict()
    assert bytes(state.pop("weight").tolist()) == b"1 w3a16-g64-zp 70x192 bfloat16 perm"
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    groups = (70, 3)
    assert shapes == {
        "bias": (70,),
        "codes": (70, 72),
        "scales": groups,
        "zeros": groups,
        "perm": (192,),
    }


def test_loading_keeps_the_address_that_a_graph_knows(device):
    layer, source = make_layer(device=device), make_layer()
    address = layer.packed.data_ptr()
    layer.load_state_dict(source.state_dict())
    assert layer.packed.data_ptr() == address
    assert_same_weight(layer.weight, source.weight)
    assert torch.equal(layer.bias.cpu(), source.bias)


def test_loading_takes_the_scale_dtype_and_permutation_of_the_state():
    layer, source = make_layer(), make_layer(dtype=torch.float32, perm=torch.randperm(192))
    layer.load_state_dict(source.state_dict())
    assert_same_weight(layer.weight, source.weight)


def test_loading_from_the_meta_device(device):
    source = make_layer("lut3-g64", device)
    hollow = Linear.from_dense(nn.Linear(192, 70, device="meta"), "lut3-g64")
    assert hollow(torch.empty(2, 192, device="meta")).shape == (2, 70)
    with pytest.raises(RuntimeError, match="assign=True"), pytest.warns(UserWarning, match="meta"):
        hollow.load_state_dict(source.state_dict())
    emptied = copy.deepcopy(hollow).to_empty(device=device)
    emptied.load_state_dict(source.state_dict())
    hollow.load_state_dict(source.state_dict(), assign=True)
    for layer in (hollow, emptied):
        assert layer.weight.device == device
        assert_same_weight(layer.weight, source.weight)


def label(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": label("1 nf4-g64 70x192 bfloat16")}, "nf4-g64.*but the layer is 'w4a16-g64"),
        ({"weight": label("3 w4a16-g64 70x192 bfloat16")}, "format version is 3"),
        ({"weight": label("1 w4a16-g64 70x192 bfloat16 sparse")}, "sparse"),
        ({"weight": torch.ones(70, 192)}, "not quantized"),
        ({"scales": None}, "scales is missing"),
        ({"scales": torch.ones(70, 3)}, "scales was cast"),
        ({"codes": torch.ones(70, 95, dtype=torch.uint8)}, "codes has the shape"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_even_when_not_strict(change, message):
    layer = make_layer()
    before = copy.deepcopy(layer.weight)
    state = make_layer().state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert_same_weight(layer.weight, before)


def test_missing_and_unexpected_entries_are_reported():
    layer = make_layer()
    assert layer.load_state_dict({"bias": layer.bias}, strict=False).missing_keys == ["weight"]
    state = layer.state_dict() | {"zeros": torch.ones(1)}
    assert layer.load_state_dict(state, strict=False).unexpected_keys == ["zeros"]


def test_a_dense_layer_refuses_the_state():
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        nn.Linear(192, 70).load_state_dict(make_layer().state_dict(), strict=False)


def test_a_version_1_state_loads_for_ever():
    state = load_file(Path(__file__).parent / "fixtures/state-dict-v1.safetensors")
    x, y = state.pop("x"), state.pop("y")
    model = nn.Sequential(
        Linear.from_dense(nn.Linear(40, 6), "w3a16-g32-zp"),
        Linear.from_dense(nn.Linear(6, 3, bias=False), "lut2"),
    )
    model.load_state_dict(state)
    assert_right(model(x), y)


def test_pickles_hold_no_packed_bytes(device):
    layer, file = make_layer(device=device), io.BytesIO()
    torch.save(layer, file)
    assert layer.packed.cpu().numpy().tobytes()[:256] not in file.getvalue()
    file.seek(0)
    loaded = torch.load(file, map_location="cpu", weights_only=False)
    assert_same_weight(loaded.weight, layer.weight)
    x = torch.randn(6, 192)
    assert torch.equal(loaded(x), layer.cpu()(x))


def test_pickles_name_what_released_ones_do():
    """Users' files hold these names, so they must stay importable wherever the code moves."""
    steps = pickletools.genops(pickle.dumps(make_layer(), protocol=2))
    names = {name for step, name, _ in steps if step.name == "GLOBAL" and "nibblemm" in name}
    assert names == {
        "nibblemm.torch._linear Linear",
        "nibblemm.torch._parameter restore_tensor",
        "nibblemm._weight from_plain",
    }


def test_a_cast_of_every_tensor_spares_the_weight():
    layer, x = make_layer(), torch.randn(6, 192).half()
    wanted = copy.deepcopy(layer).half()(x)
    assert torch.equal(layer.type(torch.float16)(x), wanted)


def test_a_forward_derivative_is_refused_and_not_zero():
    layer, x = make_layer(), torch.randn(6, 192)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        assert_right(layer(x), product(x, layer.weight, layer.bias))
        with torch.no_grad(), pytest.raises(NotImplementedError, match="forward-mode"):
            layer(torch.autograd.forward_ad.make_dual(x, x))


def test_deepcopy_owns_its_bytes_and_keeps_ties():
    first = make_layer()
    copies = copy.deepcopy(nn.ModuleList([first, Linear(first.weight)]))
    assert copies[0].packed is copies[1].packed
    assert copies[0].packed.data_ptr() != first.packed.data_ptr()
    assert_same_weight(copies[1].weight, first.weight)


def test_casts_and_moves_cost_the_scales_no_bits(device):
    weight = make_weight("w8a8", 70, 192)
    layer = Linear(weight).half().to(device).to(torch.bfloat16)
    for parameter in layer.parameters():  # as offloading does
        parameter.data = parameter.data.clone()
    assert (layer.weight.dtype, layer.weight.device) == (torch.bfloat16, device)
    assert_same_weight(layer.weight, weight)
    x = torch.randn(6, 192).bfloat16()
    assert torch.equal(layer(x.to(device)).cpu(), Linear(weight)(x))


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_accelerate_offloads_it(device, where, tmp_path):
    import accelerate

    model = nn.Sequential(make_layer("w8a8"), Linear(make_weight("w8a8", 9, 70)))
    x = torch.randn(6, 192).bfloat16()
    wanted = model(x)
    if where == "disk":
        accelerate.disk_offload(model, tmp_path, device)
    else:
        accelerate.cpu_offload(model, device)
    for _ in range(2):
        assert torch.equal(model(x), wanted)
        assert all(parameter.is_meta for parameter in model.parameters())
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(model(x), wanted)


def test_bad_arguments():
    with pytest.raises(TypeError, match="weight is a Tensor"):
        Linear(torch.ones(2, 2))
    with pytest.raises(ValueError, match="bias"):
        Linear(make_weight("w8a8", 9, 70), torch.ones(8))
    with pytest.raises(TypeError, match="Conv2d"):
        Linear.from_dense(nn.Conv2d(1, 1, 1), "w8a8")
