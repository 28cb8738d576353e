"""Cutting, joining and refusing experts, with no engine."""

from types import SimpleNamespace

import checkpoints
import pytest
import torch

import nibblemm as nm
from nibblemm.torch._layout import Layout
from nibblemm.vllm._expert_intake import DOWN, GATE, GATE_UP, UP, ExpertIntake
from nibblemm.vllm._expert_limits import formula_of

HIDDEN, WIDTH = 64, 128


def intake(rank=0, ranks=1, is_gated=True, has_bias=False, schemes=(), dtype=torch.float32):
    sizes = 2, HIDDEN, WIDTH // ranks, rank, ranks
    return ExpertIntake(*sizes, is_gated, has_bias, Layout(), "cpu", dtype, schemes, False)


def expert(is_permuted):
    """Gate, up and down."""
    first, second = (torch.randperm(k) if is_permuted else None for k in (HIDDEN, WIDTH))
    halves = [nm.quantize(torch.randn(WIDTH, HIDDEN), "w4a16-g32", perm=first) for _ in range(2)]
    return *halves, nm.quantize(torch.randn(HIDDEN, WIDTH), "w4a16-g32", perm=second)


@pytest.mark.parametrize("parts", [(GATE, UP, DOWN), (DOWN, GATE_UP), (GATE, DOWN)])
def test_the_shares_of_two_ranks_add_up_whatever_the_permutations(parts):
    experts = [dict(zip((GATE, UP, DOWN), expert(p), strict=True)) for p in (True, False)]
    x, is_gated, found, wanted = torch.randn(2, HIDDEN), parts != (GATE, DOWN), 0, []
    for rank in range(2):
        taking = intake(rank, 2, is_gated)
        for part in parts:
            assert not taking.is_whole()
            for e, own in enumerate(experts):
                taking.add(part, e, own.get(part) or nm.concat([own[GATE], own[UP]]))
        found += nm.moe(x, *taking.stacks(), torch.tensor([[0], [1]]), torch.ones(2, 1), "relu")
        assert not taking.pieces
    for row, own in zip(x, experts, strict=True):
        gate, up, down = (w.dequantize() for w in own.values())
        wanted.append(down @ ((gate @ row).relu() * (up @ row if is_gated else 1)))
    torch.testing.assert_close(found, torch.stack(wanted), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(
    ("name", "group", "is_permuted"),
    [
        ("mxfp4", 32, False),
        ("nvfp4", 16, False),
        ("w4a16-g32-zp", 32, True),
        ("fp8-b128", 128, False),
    ],
)
def test_ranks_take_whole_groups_where_equal_shares_would_cut_one(name, group, is_permuted):
    width = 6 * group
    perm = torch.randperm(width) if is_permuted else None
    gate_up = nm.quantize(torch.randn(2 * width, HIDDEN), name)
    down = nm.quantize(torch.randn(HIDDEN, width), name, perm=perm)
    shares = []
    for rank in range(4):
        sizes = 1, HIDDEN, width // 4, rank, 4
        taking = ExpertIntake(*sizes, True, False, Layout(), "cpu", torch.float32, [], False)
        taking.add(GATE_UP, 0, gate_up)
        taking.add(DOWN, 0, down)
        first, second = (w[0].dequantize() for w in taking.stacks())
        shares.append((*first.chunk(2), second.T))
    assert [len(share[0]) // group for share in shares] == [1, 2, 1, 2]
    wanted = *gate_up.dequantize().chunk(2), down.dequantize().T
    for parts, whole in zip(zip(*shares, strict=True), wanted, strict=True):
        assert torch.equal(torch.cat(parts), whole[perm] if is_permuted else whole)


def test_one_expert_whose_scales_need_fp32_widens_them_all():
    name = "w2a16-g32-h64"  # its rotation gathers equal values in one column
    taking = intake(is_gated=False, schemes=[name, name], dtype=torch.float16)
    dense = [(torch.rand(WIDTH, HIDDEN) * size).half() for size in (1, 3e4)]
    alone = [nm.quantize(matrix, name) for matrix in dense]
    assert [w.scales().dtype for w in alone] == [torch.float16, torch.float32]
    for e, matrix in enumerate(dense):
        taking.add(GATE, e, matrix)
        taking.add(DOWN, e, matrix.T)
    assert torch.equal(
        taking.stacks()[0].dequantize(), torch.stack([w.dequantize() for w in alone])
    )


@pytest.mark.parametrize(
    ("options", "part", "make", "message"),
    [
        ({}, GATE, lambda: expert(False)[2], r"is \[64, 128\] in the checkpoint, but \[128, 64\]"),
        ({}, DOWN, lambda: torch.ones(HIDDEN, WIDTH), "but an expert came dense"),
        ({"ranks": 8}, DOWN, lambda: expert(False)[2], "8 ranks cuts inside a group of 32"),
        ({"ranks": 2, "has_bias": True}, DOWN, lambda: expert(True)[2], "a bias and a permutation"),
    ],
)
def test_an_expert_that_does_not_fit_is_refused(options, part, make, message):
    with pytest.raises(ValueError, match=message):
        intake(**options).add(part, 0, make())


@pytest.mark.parametrize(
    "layout", [checkpoints.awq, checkpoints.compressed_w4a16, checkpoints.fp8_blocks]
)
def test_a_cut_inside_a_group_is_known_from_the_shapes(layout):
    from nibblemm.vllm._checkpoint import Checkpoint

    (tensors, config), shapes = layout(), {}
    for part, shape in (("gate_proj", (768, 128)), ("down_proj", (128, 768))):
        shapes |= {f"mlp.experts.0.{part}.{m}": [*t.shape] for m, t in tensors(*shape).items()}
    checkpoint = Checkpoint(config, shapes, True)
    for equally, wanted in ((True, [4, 8]), (False, [8])):
        cuts = [r for r in (1, 2, 3, 4, 8) if checkpoint.cuts_a_group("mlp.experts", r, equally)]
        assert cuts == wanted


def test_stacks_that_no_layer_claims_reach_vllm_as_they_are():
    from nibblemm.vllm._checkpoint import Checkpoint

    (pairs, groups, _), name = checkpoints.fp4("mxfp4", 2, 16, 32), "mlp.experts.down_proj"
    state = {f"{name}_blocks": pairs[:, :, None], f"{name}_scales": groups}
    checkpoint = Checkpoint({"quant_method": "mxfp4"}, {k: t.shape for k, t in state.items()}, True)
    passed = dict(checkpoint.decode(state.items(), torch.device("cpu"), torch.float32))
    assert all(passed[key] is tensor for key, tensor in state.items())


def test_the_experts_of_other_ranks_are_not_read():
    from nibblemm.vllm._checkpoint import Checkpoint

    tensors, config = checkpoints.modelopt()
    state = {f"mlp.experts.{e}.w2.{m}": t for e in range(3) for m, t in tensors(16, 32).items()}
    checkpoint = Checkpoint(config, {key: [*t.shape] for key, t in state.items()}, True)
    checkpoint.claim_experts("mlp.experts", range(1, 2), False)
    decoded = checkpoint.decode(state.items(), torch.device("cpu"), torch.float32)
    assert [key for key, _ in decoded] == ["mlp.experts.1.w2.weight"]


@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        ("silu", (10, None, None), ("silu", 10, 1, 0)),
        ("relu2_no_mul", (None, None, None), ("relu2", 0, 1, 0)),
        ("swigluoai_uninterleave", (5, 1.5, 1), ("silu", 5, 1.5, 1)),
        ("silu", (None, 1.5, None), None),
        ("gelu", (10, None, None), None),
        ("swiglustep", (None, None, None), None),
    ],
)
def test_formulas(name, given, wanted):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    numbers = dict(zip(("swiglu_limit", "swiglu_alpha", "swiglu_beta"), given, strict=True))
    layer = SimpleNamespace(activation=MoEActivation(name), apply_router_weight_on_input=False)
    vars(layer).update(numbers)
    assert formula_of(layer) == (wanted and (*wanted, False))
