"""`_scaled_mm` in batch-invariant mode."""

import pytest
import torch
from checks import assert_product, randn, same_bits
from torch.nn import functional

import kmint
from kmint._mode import scaled

M, N, K = 64, 256, 512
FP8, F32 = torch.float8_e4m3fn, torch.float32


def operands(device, scaling):
    """The codes, their scales in the layout that PyTorch wants, and the matrices that they stand for."""
    a, b = randn(device, M, K, dtype=FP8), randn(device, N, K, dtype=FP8).T
    shapes = {
        "tensor": ((1, 1), (1, 1)),
        "row": ((M, 1), (1, N)),
        "block": ((M, K // 128), (K // 128, N // 128)),
    }
    scales = [torch.rand(shape[::-1], device=device).T + 0.5 for shape in shapes[scaling]]
    values = [
        codes.double()
        * torch.kron(
            scale.double().contiguous(),
            scale.new_ones(codes.shape[0] // scale.shape[0], codes.shape[1] // scale.shape[1]).double(),
        )
        for codes, scale in zip((a, b), scales, strict=True)
    ]
    return a, b, *scales, values


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_fast_accumulation_changes_nothing(device, calls, scaling):
    a, b, a_scale, b_scale, values = operands(device, scaling)
    bias = randn(device, N)
    with kmint.batch_invariant():
        result = torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=torch.bfloat16)
        fast = torch._scaled_mm(
            a[:3], b, a_scale[:3], b_scale, bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
    assert [op for op, _ in calls] == ["gemm"] * 2
    assert_product(result, *values, bias, c=1e-3)
    assert same_bits(fast, result[:3])


@pytest.mark.skipif(not hasattr(functional, "scaled_mm"), reason="PyTorch has it from 2.10")
@pytest.mark.parametrize(
    ("scaling", "recipes"),
    [
        ("tensor", "TensorWise TensorWise"),
        ("row", "RowWise RowWise"),
        ("block", "BlockWise1x128 BlockWise128x128"),
    ],
)
def test_the_functional_form(device, calls, scaling, recipes):
    a, b, a_scale, b_scale, values = operands(device, scaling)
    a_recipe, b_recipe = (getattr(functional.ScalingType, name) for name in recipes.split())
    with kmint.batch_invariant():
        result = functional.scaled_mm(a, b, a_scale, a_recipe, b_scale, b_recipe)
    assert len(calls) == 1
    assert_product(result, *values, c=1e-3)


@pytest.mark.gpu
def test_an_fp8_result_is_pytorchs_within_a_rounding():
    a, b, a_scale, b_scale, _ = operands("cuda", "tensor")
    stock = torch._scaled_mm(a, b, a_scale * 10, b_scale).float()
    with kmint.batch_invariant():
        result = torch._scaled_mm(a, b, a_scale * 10, b_scale)
    assert result.dtype == FP8
    assert stock.max() == torch.finfo(FP8).max
    torch.testing.assert_close(result.float(), stock, rtol=0.125, atol=0.5)


def test_scaled_addmm_of_a_later_pytorch(device):
    """The pinned PyTorch lacks the operator, so this calls kmint's version with its arguments."""
    a, b, a_scale, b_scale, (x, y) = operands(device, "row")
    term = randn(device, M, N)
    wanted = 2 * term.double() + 0.5 * x @ y
    add_in_place = scaled.OPS["scaled_mm"]["_scaled_addmm_"]
    assert add_in_place(term, a, b, [a_scale], [1], [], [b_scale], [1], [], [], beta=2, alpha=0.5) is term
    assert (term - wanted).norm() < 2**-8 * wanted.norm()


@pytest.mark.skipif(not hasattr(functional, "scaled_addmm"), reason="needs a newer PyTorch")
def test_every_form_of_scaled_addmm_is_routed(device, calls):
    a, b, a_scale, b_scale, (x, y) = operands(device, "row")
    term, per_row, factors = randn(device, M, N), functional.ScalingType.RowWise, {"beta": 2, "alpha": 0.5}
    scaling = a_scale, per_row, b_scale, per_row
    with kmint.batch_invariant():
        result = functional.scaled_addmm(term, a, b, *scaling, **factors)
        in_place = functional.scaled_addmm_(term.clone(), a, b, *scaling, **factors)
        out = term.new_empty(0)
        torch._scaled_addmm(term, a, b, [a_scale], [1], [], [b_scale], [1], [], **factors, out=out)
    assert [op for op, _ in calls] == ["gemm"] * 3
    wanted = 2 * term.double() + 0.5 * x @ y
    assert (result - wanted).norm() < 2**-8 * wanted.norm()
    assert same_bits(in_place, result)
    assert same_bits(out, result)
