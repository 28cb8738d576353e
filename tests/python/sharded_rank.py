"""One of the two ranks that test_parallel.py starts."""

import copy

import pytest
import torch
import torch.distributed as dist
from oracle import assert_right, make_weight
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

from nibblemm.torch import Linear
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
    for scheme in ("w3a16-g64-zp", "w8a16-zp", "lut3x2-g256", "w4a4-h128", "fp8-b128"):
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
        (layer("w4a4-h64", 8, 64), RowParallel(), "a Hadamard block of 64"),
        (layer("lut2x2", 8, 66), RowParallel(), "a pair"),
        (layer("w4a8", 8, 64, perm=torch.randperm(64)), RowParallel(), "the permutation"),
    ]:
        shape = whole.weight.shape
        with pytest.raises(ValueError, match=message):
            parallelize_module(whole, mesh, style)
        assert whole.weight.shape == shape


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    cpus = init_device_mesh("cpu", (2,))
    shards_hold_the_same_weights(cpus)
    products_and_gradients_match(cpus)
    a_stored_activation_scale_is_shared(cpus)
    bad_cuts_are_refused_by_name(cpus)
    print("passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()
