"""The schemes with `-s24`."""

import pytest
import torch
from oracle import assert_right, assert_same_weight, make_weight, product
from safetensors import safe_open
from test_hessian import error, samples
from tiny_models import IDS, from_pretrained, mixture, schemes_of, stacks_of, tiny

import nibblemm as nm
from nibblemm.torch import choose_schemes, quantize_model, use_sparsity
from nibblemm.torch._cuts import take_columns
from nibblemm.torch._stacks import alike

DENSE = ["w4a8", "w4a8-g32", "w8a8", "fp8", "w4a16", "w4a16-g128", "w4a16-g32-zp"]
N, K = 40, 192


def pruned(dense, weights=1):
    """In each four, the two largest."""
    k = dense.shape[-1]
    quads = torch.nn.functional.pad((dense * weights).abs(), (0, -k % 4)).unflatten(-1, (-1, 4))
    kept = torch.zeros_like(quads).scatter(-1, quads.topk(2).indices, 1)
    return dense * kept.flatten(-2)[..., :k] + 0


@pytest.mark.parametrize("scheme", DENSE)
@pytest.mark.parametrize("k", [3, 130, 257])
def test_quantize_keeps_the_two_largest_and_products_are_right(device, scheme, k):
    dense, x = torch.randn(N, k, device=device), torch.randn(5, k, device=device).half()
    w, twin = nm.quantize(dense, f"{scheme}-s24"), nm.quantize(pruned(dense), scheme)
    assert torch.equal(w.dequantize(), twin.dequantize())
    assert_right(nm.linear(x, w), product(x, twin))
    if scheme in ("w4a8", "w8a8"):
        assert torch.equal(nm.linear(x, w), nm.linear(x, twin))


@pytest.mark.parametrize(("scheme", "bits"), [("w4a8-s24", 3), ("fp8-s24", 5)])
def test_the_size(scheme, bits):
    assert make_weight(scheme, 64, 1024).nbytes == 64 * (1024 * bits // 8 + 4)


def test_importance_weighs_the_choice_but_never_prefers_a_zero():
    dense, importance = torch.randn(N, K), torch.rand(K) * 9
    w = nm.quantize(dense, "w8a8-s24", importance=importance)
    assert torch.equal(w.codes(), nm.quantize(pruned(dense, importance**0.5), "w8a8").codes())
    importance[::2] = 0
    w = nm.quantize(pruned(dense), "w8a8-s24", importance=importance)
    assert torch.equal(w.codes(), nm.quantize(pruned(dense), "w8a8").codes())


@pytest.mark.parametrize("scheme", DENSE)
def test_a_weight_that_is_2_of_4_keeps_its_codes(device, scheme):
    twin = nm.quantize(pruned(torch.randn(2, N, K, device=device)), scheme)
    w = nm.as_sparse(twin)
    assert w.scheme == f"{scheme}-s24"
    assert torch.equal(w.codes(), twin.codes())
    assert torch.equal(w.scales(), twin.scales())


def test_a_third_nonzero_is_refused_with_its_place(device):
    codes = torch.full((N, K), 8, dtype=torch.uint8, device=device)
    codes[7, [132, 134, 135]] = codes[9, :4] = 3
    with pytest.raises(ValueError, match=r"codes: element \[7, 135\] is the third"):
        nm.Weight.from_codes(codes, torch.ones(N, device=device), "w4a8-s24")
    with pytest.raises(ValueError, match="nf4 takes no -s24"):
        nm.as_sparse(make_weight("nf4", N, K))
    with pytest.raises(ValueError, match=r"dense: element \[0, 1\] is nan"):
        nm.quantize(torch.tensor([[9, torch.nan, 9, 9]], device=device), "w8a8-s24")


def test_negative_zeros_count_as_zeros():
    codes = torch.tensor([[0x80, 5, 0x80, 6, 0, 0x80, 0, 7]], dtype=torch.uint8)
    w = nm.Weight.from_codes(codes, torch.ones(1), "fp8-s24")
    assert w.codes().tolist() == [[0, 5, 0, 6, 0, 0x80, 0, 7]]


@pytest.mark.parametrize("scheme", ["w8a8-s24", "fp8-s24", "w4a16-g32-zp-s24", "w4a8-h64-s24"])
def test_a_hessian_prunes_better_than_importance(device, scheme):
    dense, x, unseen = torch.randn(N, K, device=device), samples(2000), samples(500)
    w = nm.quantize(dense, scheme, hessian=x.T @ x)
    weighed = nm.quantize(dense, scheme, importance=x.square().sum(0))
    assert w.scheme == scheme
    assert error(dense, w, unseen) < error(dense, weighed, unseen) / 1.5


@pytest.mark.parametrize("k", [5, 131])
def test_a_hessian_with_odd_sizes_and_a_permutation(device, k):
    dense, perm, x = torch.randn(3, k, device=device), torch.randperm(k), samples(1000, k)
    w, nearest = (nm.quantize(dense, "w8a8-s24", perm=perm, hessian=h) for h in (x.T @ x, None))
    assert error(dense, w, x) < error(dense, nearest, x)


def test_files_have_version_2(tmp_path):
    w = make_weight("w4a16-g32-zp-h32-s24", N, K)
    nm.save(tmp_path / "w", {"w": w})
    assert_same_weight(nm.load(tmp_path / "w", w.device)["w"], w)
    with safe_open(tmp_path / "w", "pt") as file:
        assert file.metadata()["nibblemm.format_version"] == "2"


def test_a_cut_must_not_cross_a_quad():
    w = make_weight("w8a8-s24", N, 24)
    assert torch.equal(take_columns(w, 1, 2)[0].codes(), w.codes()[:, 12:])
    with pytest.raises(ValueError, match="cuts inside a sparse run of 4"):
        take_columns(w, 1, 4)


@pytest.mark.parametrize(
    ("schemes", "shared"),
    [
        (["w4a16-g32-s24", "w4a16-g32"], "w4a16-g32"),
        (["w4a16-g32-s24", "w4a16-g32-zp-s24"], "w4a16-g32-zp-s24"),
    ],
)
def test_a_checkpoints_experts_are_sparse_only_if_all_are(schemes, shared):
    experts = [nm.quantize(torch.randn(N, K), scheme) for scheme in schemes]
    stack = nm.stack(alike(experts))
    assert stack.scheme == shared
    assert torch.equal(stack.dequantize(), torch.stack([w.dequantize() for w in experts]))


def half_pruned(model, part):
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.data = pruned(parameter.data)
    return model


@torch.no_grad()
def test_a_quantized_model_converts_saves_and_loads(device, tmp_path):
    model, ids = half_pruned(mixture("mixtral"), "down_proj").to(device), IDS.to(device)
    quantize_model(model, "w8a8")
    logits = model(ids).logits
    assert use_sparsity(model) == ["model.layers.0.mlp.experts.down_proj"]
    assert torch.equal(model(ids).logits, logits)
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path).to(device)
    assert {w.scheme for w in stacks_of(loaded).values()} == {"w8a8", "w8a8-s24"}
    assert torch.equal(loaded(ids).logits, logits)


@torch.no_grad()
def test_choose_schemes_picks_it_where_it_costs_nothing_and_calibration_keeps_it():
    model, batches = half_pruned(tiny("llama"), "down_proj"), [torch.randint(50, (8, 40))]
    menu = ["w4a16-g32", "w4a16-g32-s24"]
    schemes = choose_schemes(model, batches, bits=4.83, schemes=menu)
    quantize_model(model, schemes, calibration=batches)
    sparse = {name for name, scheme in schemes_of(model).items() if scheme == menu[1]}
    assert {f"model.layers.{i}.mlp.down_proj" for i in range(2)} <= sparse
    assert len(sparse) < len(schemes) / 2
