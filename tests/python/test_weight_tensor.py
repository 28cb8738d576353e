"""A layer's weight, as model code and other libraries use it: a tensor."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from oracle import assert_right, assert_same_weight, make_weight, relative_error
from torch import nn
from torch.nn import functional

import nibblemm as nm
from nibblemm.torch import Linear, dequantize_model, load_model, quantize_model, save_model

goes_dense = pytest.mark.filterwarnings("ignore:a quantized weight was given values")


def make_layer(scheme="nf4-g64", device="cpu", n=70):
    return Linear(make_weight(scheme, n, 128, device), torch.randn(n, device=device))


def make_pair(scheme="w8a8"):
    model = nn.Sequential(nn.Linear(128, 128, False), nn.Linear(128, 128, False))
    quantize_model(model, scheme)
    return model


def test_it_is_a_floating_point_parameter_and_a_weight(device):
    layer = make_layer(device=device)
    weight = layer.weight
    assert isinstance(weight, nn.Parameter) and isinstance(weight, nm.Weight)
    assert [(p.dtype, p.numel()) for p in layer.parameters()] == [
        (torch.float32, 70 * 128),
        (torch.float32, 70),
    ]
    assert (weight.requires_grad, weight.nbytes) == (False, layer.packed.numel())
    assert_same_weight(weight.to("cpu"), weight)


READS = {
    "arithmetic": lambda w: w * 2 + w,
    "a product": lambda w: w @ torch.ones(128, 3, device=w.device),
    "its transpose": lambda w: torch.ones(3, 128, device=w.device) @ w.T,
    "a slice of a slice": lambda w: w[3:][::2, 5] + 0,
    "parts": lambda w: torch.stack(w.data.chunk(2)),
    "a reshape": lambda w: w.t().reshape(-1, 10).sum(0),
    "its bits": lambda w: w.view(torch.int16)[1].float(),
    "a cast": lambda w: w.double(),
    "a list": lambda w: torch.tensor(w[0].tolist()),
    "an array": lambda w: torch.tensor(w.cpu().numpy()),
    "one value": lambda w: torch.tensor(w[2, 3].item()),
    "a pickle of a row": lambda w: pickle.loads(pickle.dumps(w[1])),
    "a look-up": lambda w: functional.embedding(torch.tensor([1, 4], device=w.device), w),
    "quantizing again": lambda w: nm.quantize(w, "w8a16").dequantize(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_the_dequantized_values(read, mode, device):
    weight = make_layer("w4a4", device).weight
    with mode():
        assert torch.equal(read(weight), read(weight.dequantize()))


@pytest.mark.parametrize("take", [lambda w: w, lambda w: w.data, lambda w: w[2:].T])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_dense_parameter_takes_its_data(take, mode, device):
    with mode():
        layer, dense = make_layer(device=device), nn.Linear(1, 1, device=device)
        dense.weight.data = take(layer.weight)
        assert torch.equal(dense.weight, take(layer.weight.dequantize()))


def assign(weight, values):
    weight.data = values


def add_to_data(weight, values):
    weight.data += values


WRITES = {
    "copy_": lambda w, d: w.copy_(w + d),
    "data =": lambda w, d: assign(w, w + d),
    "data +=": add_to_data,
    "add_ on a detached one": lambda w, d: w.detach().add_(d),
    "one row": lambda w, d: w.data[3].add_(d[3]),
    "by index": lambda w, d: w.__setitem__((slice(2, 9), 4), w[2:9, 4] + d[2:9, 4]),
    "through the transpose": lambda w, d: w.T.add_(d.T),
    "out=": lambda w, d: torch.add(w, d, out=w),
    "foreach": lambda w, d: torch._foreach_add_([w], [d]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_change_that_rounding_would_take_makes_the_weight_dense(write, device):
    layer, x = make_layer(device=device), torch.randn(4, 128, device=device)
    wanted, change = layer.weight.dequantize(), 0.003 * torch.randn(70, 128, device=device)
    write(wanted, change)
    with pytest.warns(UserWarning, match="now dense"):
        write(layer.weight, change)
    assert torch.equal(layer.weight, wanted)
    assert not isinstance(layer.weight, nm.Weight)
    assert_right(layer(x), functional.linear(x, wanted, layer.bias))
    assert torch.equal(layer.state_dict()["weight"], wanted)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert_right(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    torch.compiler.reset()


@pytest.mark.parametrize("scheme", ["w8a8", "lut4-g64", "w4a16-g32-zp-h64"])
def test_new_values_are_quantized_in_place(scheme, device):
    layer = Linear.from_dense(nn.Linear(128, 70, device=device), scheme)
    new = layer.weight.flip(0).neg()
    address, weight = layer.packed.data_ptr(), layer.weight
    wanted = nm.quantize(new, scheme, weight.table(), weight.scales().dtype)
    weight.data.copy_(new)
    assert layer.packed.data_ptr() == address
    assert_same_weight(weight, wanted)


@goes_dense
@pytest.mark.parametrize("scheme", ["w4a16-g32", "w8a16", "nf4-g64", "mxfp4", "nvfp4"])
def test_new_values_in_a_part_leave_the_rest_as_it_was(scheme):
    weight = Linear.from_dense(nn.Linear(128, 70), scheme).weight
    before, new = weight.dequantize(), torch.randn(30, 128)
    weight[:30] = new
    assert torch.equal(weight[30:], before[30:])
    assert relative_error(weight[:30], new) < 0.1


def test_a_write_that_changes_nothing_leaves_the_codes(device):
    layer = make_layer("w4a8", device)
    before = copy.deepcopy(layer.weight)
    layer.weight.mul_(1).copy_(before.clone())
    layer.weight.data = layer.weight.data.half()
    assert layer.weight.dtype == torch.float16
    assert_same_weight(layer.weight, before)


@goes_dense
def test_copies_and_earlier_data_do_not_follow_a_write():
    layer = make_layer()
    values = layer.weight.dequantize()
    saved, cloned, cast = layer.weight.data, layer.weight.clone(), layer.weight.double()
    layer.weight.data = values + 0.001
    assert all(torch.equal(kept.float(), values) for kept in (saved, cloned, cast))
    layer.weight.data = saved
    assert layer.weight.scheme == "nf4-g64"


def test_writes_that_cannot_take_effect_are_refused():
    weight = make_layer().weight
    with pytest.raises(RuntimeError, match="quantized"):
        weight.t_()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0
    with pytest.raises(BufferError, match="quantized"):
        np.from_dlpack(weight)
    for reach_the_memory in (torch.from_dlpack, torch.to_dlpack, lambda w: w.data.apply_(abs)):
        with pytest.raises((RuntimeError, BufferError)):
            reach_the_memory(weight)


@goes_dense
def test_a_weight_that_is_unfrozen_trains_as_the_dense_one(device):
    model = make_pair("w4a16-g64").to(device)
    twin, x = dequantize_model(copy.deepcopy(model)), torch.randn(4, 128, device=device)
    for each in (model.requires_grad_(True), twin):
        optimizer = torch.optim.AdamW(each.parameters())
        for _ in range(3):
            each(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert relative_error(model(x), twin(x)) < 1e-5


def test_averaging_an_unchanged_model_changes_nothing():
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    model = make_pair()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for _ in range(3):
        average.update_parameters(model)
    assert_same_weight(average.module[0].weight, model[0].weight)


@pytest.mark.parametrize("make", [lambda w: w, lambda w: Linear(w).weight.detach()])
@pytest.mark.parametrize("assigns", [False, True])
def test_a_weight_never_changes_through_a_layer(make, assigns):
    w = make(make_weight("w8a8", 128, 128))
    before, source = copy.deepcopy(w), make_pair()
    model = nn.Sequential(Linear(w), Linear(w))
    model[1].load_state_dict({"weight": w}, assign=assigns)
    model.load_state_dict(source.state_dict())
    assert_same_weight(w, before)
    for got, wanted in zip(model, source, strict=True):
        assert_same_weight(got.weight, wanted.weight)


def test_tied_layers_stay_tied_unless_the_state_parts_them():
    model, source = make_pair(), make_pair()
    model[1].weight = model[0].weight
    model.load_state_dict(pickle.loads(pickle.dumps(model)).state_dict())
    assert model[1].weight is model[0].weight
    model.load_state_dict(source.state_dict())
    for got, wanted in zip(model, source, strict=True):
        assert_same_weight(got.weight, wanted.weight)


def test_parameters_load_with_torchs_default_safety():
    layer, file = make_layer(), io.BytesIO()
    torch.save(dict(layer.named_parameters()), file)
    file.seek(0)
    assert_same_weight(torch.load(file)["weight"], layer.weight)


@goes_dense
def test_a_layer_that_went_dense_saves_loads_and_is_quantized_again(tmp_path):
    model, x = make_pair(), torch.randn(4, 128)
    model[1].weight[0, 0] += 1e-4
    save_model(model, tmp_path / "model.safetensors")
    from_state, from_file = make_pair(), load_model(make_pair(), tmp_path / "model.safetensors")
    from_state.load_state_dict(model.state_dict())
    assert torch.equal(from_state(x), model(x)) and torch.equal(from_file(x), model(x))
    assert quantize_model(model, "w4a8").quantized == {"1": "w4a8"}
    assert model[1].weight.scheme == "w4a8"


def test_the_way_back_to_dense_keeps_ties_and_hooks():
    model, calls = make_pair(), []
    model[1].weight = model[0].weight
    model[0].register_forward_hook(lambda layer, *_: calls.append(type(layer)))
    values = model[0].weight.dequantize()
    assert dequantize_model(model, torch.bfloat16) is model
    assert model[1].weight is model[0].weight and model[0].weight.requires_grad
    assert torch.equal(model[0].weight, values.bfloat16())
    model(torch.ones(128).bfloat16())
    assert calls == [nn.Linear]


def test_a_patched_forward_survives_and_runs_the_quantized_product():
    model, x = nn.Sequential(nn.Linear(128, 70)), torch.randn(4, 128)
    plain = Linear.from_dense(model[0], "w4a4")
    inner = model[0].forward
    model[0].forward = lambda x: 2 * inner(x)
    quantize_model(model, "w4a4")
    assert torch.equal(model(x), 2 * plain(x))


def test_torch_func(device):
    layer, x = make_layer(device=device), torch.randn(3, 128, device=device)
    twin = dequantize_model(nn.Sequential(copy.deepcopy(layer)))[0]

    def results(model):
        def loss(parameters, row):
            return torch.func.functional_call(model, parameters, row).square().sum()

        per_row = torch.func.vmap(torch.func.grad(loss), (None, 0))
        biases = torch.stack([model.bias, -model.bias]).detach()
        return [
            torch.func.grad(lambda x: model(x).square().sum())(x),
            torch.func.jacrev(model)(x[0]),
            per_row({"bias": model.bias.detach()}, x)["bias"],
            per_row(dict(model.named_parameters()), x)["weight"],
            torch.func.vmap(lambda bias: loss({"bias": bias}, x))(biases),
        ]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*performance drop")
        for got, wanted in zip(results(layer), results(twin), strict=True):
            assert_right(got, wanted)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_inputs(layout, device):
    layer = make_layer("w8a8", device)
    rows = [torch.randn(m, 128, device=device, requires_grad=True) for m in (2, 5)]
    y = layer(torch.nested.as_nested_tensor(rows, layout=layout)).unbind()
    assert all(torch.equal(got, layer(x)) for got, x in zip(y, rows, strict=True))
    y[1].sum().backward()
    assert_right(rows[1].grad[0], layer.weight.sum(0))


def test_compiled_code_reads_the_weight(device):
    layer, x = make_layer(device=device), torch.randn(4, 128, device=device)

    def step(x):
        weight = layer.weight
        return x @ weight.T + functional.linear(x, weight) + weight[:, 0].to(x.dtype) + layer(x)

    assert_right(torch.compile(step, fullgraph=True, backend="aot_eager")(x), step(x))
    assert layer.half().weight.dtype == torch.float16  # though the compiler refers to it


def report(model, x, queue):
    queue.put((model(x).tolist(), nm.linear(x, model.extra).tolist()))


def test_a_spawned_process_takes_a_model():
    model, x = make_pair(), torch.randn(2, 128)
    model.extra = make_weight("nf4", 3, 128)
    context = torch.multiprocessing.get_context("spawn")
    queue = context.Queue()
    process = context.Process(target=report, args=(model, x, queue))
    process.start()
    got = queue.get(timeout=200)
    process.join()
    assert got == (model(x).tolist(), nm.linear(x, model.extra).tolist())
