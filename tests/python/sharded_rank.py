"""One of the two ranks that test_parallel.py starts."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import assert_right, assert_same_weight, make_weight
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

from nibblemm.torch import Linear, load_model, save_model
from nibblemm.torch.parallel import ColumnParallel, RowParallel


def layer(scheme, n, k, **options):
    return Linear(make_weight(scheme, n, k, **options), torch.randn(n))


def compare(whole, sharded, x):
    results = []
    for model in (whole, sharded):
        leaf = x.clone().requires_grad_()
        y = model(leaf)
        y.square().sum().backward()
        results.append((y, leaf.grad))
    for wanted, got in zip(*results, strict=True):
        assert_right(got, wanted)


def shards_hold_the_same_weights(mesh):
    halves = torch.cat([torch.randperm(256), 256 + torch.randperm(256)])
    for scheme in (
        "w3a16-g64-zp",
        "w8a16-zp",
        "lut3x2-g256",
        "w4a4-h128",
        "fp8-b128",
        "mxfp4",
        "nvfp4",
    ):
        whole = layer(scheme, 256, 512, perm=halves)
        for axis, style in enumerate([ColumnParallel(), RowParallel()]):
            shard = parallelize_module(copy.deepcopy(whole), mesh, style)
            wanted = whole.weight.dequantize().chunk(2, axis)[mesh.get_local_rank()]
            assert torch.equal(shard.weight.dequantize(), wanted), (scheme, axis)


def products_and_gradients_match(mesh):
    whole = nn.Sequential(layer("nf4-g32", 128, 70), nn.ReLU(), layer("w4a16-g32-zp-h64", 9, 128))
    x = torch.randn(2, 3, 70)
    for cut in (True, False):
        plan = {"0": ColumnParallel(gather_output=not cut), "2": RowParallel(split_input=not cut)}
        whole.zero_grad()
        sharded = parallelize_module(copy.deepcopy(whole), mesh, plan)
        compare(whole, sharded, x)
        assert_right(sharded[0].bias.grad, whole[0].bias.grad.chunk(2)[mesh.get_local_rank()])
        assert_right(sharded[2].bias.grad, whole[2].bias.grad)
        compare(whole, torch.compile(sharded, fullgraph=True, backend="aot_eager"), x)


def a_stored_activation_scale_is_shared(mesh):
    whole, x = layer("w8a8", 9, 128, x_scale=0.03), torch.randn(3, 128)
    compare(whole, parallelize_module(copy.deepcopy(whole), mesh, RowParallel(split_input=True)), x)


def bad_cuts_are_refused_by_name(mesh):
    for whole, style, message in [
        (layer("w4a8", 9, 64), ColumnParallel(), "N = 9 does not divide"),
        (layer("fp8-b128", 128, 64), ColumnParallel(), "a block of scales"),
        (layer("nf4-g64", 8, 192), RowParallel(), "a group of 64"),
        (layer("nvfp4", 8, 48), RowParallel(), "a group of 16"),
        (layer("w4a4-h64", 8, 64), RowParallel(), "a Hadamard block of 64"),
        (layer("lut2x2", 8, 66), RowParallel(), "a pair"),
        (layer("w4a8", 8, 64, perm=torch.randperm(64)), RowParallel(), "the permutation"),
    ]:
        shape = whole.weight.shape
        with pytest.raises(ValueError, match=message):
            parallelize_module(whole, mesh, style)
        assert whole.weight.shape == shape


def a_rank_refuses_the_part_of_another(mesh, folder):
    whole = nn.Sequential(layer("nf4-g32", 64, 64))
    own, fresh = (
        parallelize_module(copy.deepcopy(whole), mesh, {"0": ColumnParallel()}) for _ in range(2)
    )
    rank = mesh.get_local_rank()
    save_model(own, folder / f"{rank}.safetensors")
    torch.save(own.state_dict(), folder / f"{rank}.pt")
    dist.barrier()
    load_model(fresh, folder / f"{rank}.safetensors")
    fresh.load_state_dict(torch.load(folder / f"{rank}.pt"))
    message = f"part {1 - rank} of 2 along N, but this rank holds part {rank}"
    with pytest.raises(ValueError, match=message):
        load_model(fresh, folder / f"{1 - rank}.safetensors")
    with pytest.raises(RuntimeError, match=message):
        fresh.load_state_dict(torch.load(folder / f"{1 - rank}.pt"), strict=False)
    assert_same_weight(fresh[0].weight, own[0].weight)
    unnamed = {name: value for name, value in own.state_dict().items() if "shard" not in name}
    fresh.load_state_dict(unnamed)  # as release 0.1.0 stored it


def data_parallel_training_leaves_the_codes():
    torch.manual_seed(0)
    model = nn.Sequential(layer("w4a8", 9, 64))
    before = copy.deepcopy(model[0].weight)
    nn.parallel.DistributedDataParallel(model)(torch.randn(3, 64)).sum().backward()
    assert_same_weight(model[0].weight, before)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    cpus = init_device_mesh("cpu", (2,))
    shards_hold_the_same_weights(cpus)
    products_and_gradients_match(cpus)
    a_stored_activation_scale_is_shared(cpus)
    bad_cuts_are_refused_by_name(cpus)
    a_rank_refuses_the_part_of_another(cpus, Path(sys.argv[1]))
    data_parallel_training_leaves_the_codes()
    print("passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()
