"""`_grouped_mm` in batch-invariant mode."""

import pytest
import torch
from checks import assert_product, randn, same_bits

import kmint

EXPERTS, ROWS, N, K = 3, 48, 40, 72
ENDS = 16, 16, 48  # the second expert has no rows


@pytest.mark.parametrize("form", ["rows", "columns", "batched"])
def test_each_group_has_the_bits_of_its_dense_product(device, form):
    x, weights = randn(device, ROWS, K), randn(device, EXPERTS, N, K)
    offsets = torch.tensor(ENDS, device=device, dtype=torch.int32)
    wanted = torch.cat([kmint.linear(x[:16], weights[0]), kmint.linear(x[16:], weights[2])])
    with kmint.batch_invariant():
        if form == "rows":
            assert same_bits(torch._grouped_mm(x, weights.mT, offsets), wanted)
        elif form == "columns":
            assert same_bits(torch._grouped_mm(weights, x.T, offsets), wanted.T)
        else:
            assert same_bits(torch._grouped_mm(x.view(EXPERTS, 16, K), weights.mT)[0], wanted[:16])


@pytest.mark.skipif("out" not in torch.ops.aten._grouped_mm.overloads(), reason="needs a newer PyTorch")
def test_the_out_form_is_routed(device, calls):
    x, weights = randn(device, ROWS, K), randn(device, EXPERTS, N, K)
    offsets, out = torch.tensor(ENDS, device=device, dtype=torch.int32), x.new_empty(ROWS, N)
    with kmint.batch_invariant():
        assert torch._grouped_mm(x, weights.mT, offsets, out=out) is out
        assert same_bits(out, torch._grouped_mm(x, weights.mT, offsets))
    assert [op for op, _ in calls] == ["grouped_matmul"] * 2


def test_gradients(device):
    x, weights = randn(device, ROWS, K).requires_grad_(), randn(device, EXPERTS, N, K).requires_grad_()
    offsets, grad = torch.tensor(ENDS, device=device, dtype=torch.int32), randn(device, ROWS, N)
    with kmint.batch_invariant():
        torch._grouped_mm(x, weights.mT, offsets).backward(grad)
    assert_product(x.grad[16:], grad[16:], weights[2])
    assert_product(weights.grad[2], grad[16:].T, x[16:])


@pytest.mark.parametrize("form", ["rows", "columns", "batched", "functional", "out"])
def test_fp8_groups_have_the_bits_of_their_dense_products(device, form):
    if form == "out" and "out" not in torch.ops.aten._scaled_grouped_mm_v2.overloads():
        pytest.skip("needs a newer PyTorch")
    x, weights = (randn(device, *shape, 128, dtype=torch.float8_e4m3fn) for shape in ((ROWS,), (EXPERTS, 32)))
    x_scale, scales = torch.rand(ROWS, device=device), torch.rand(EXPERTS, 32, device=device)
    offsets = torch.tensor([16, 32, 48], device=device, dtype=torch.int32)
    batch, batch_scale = x.view(EXPERTS, 16, -1), x_scale.view(EXPERTS, 16)
    wanted = kmint.bmm_fp8(batch, weights.mT, batch_scale[..., None], scales[:, None], torch.bfloat16)
    per_row = torch.nn.functional.ScalingType.RowWise
    run = {
        "rows": lambda: torch._scaled_grouped_mm(x, weights.mT, x_scale, scales, offsets),
        "columns": lambda: torch._scaled_grouped_mm(weights, x.T, scales, x_scale, offsets).T,
        "batched": lambda: torch._scaled_grouped_mm(batch, weights.mT, batch_scale, scales).flatten(0, 1),
        "functional": lambda: torch.nn.functional.scaled_grouped_mm(
            x, weights.mT, x_scale, per_row, scales, per_row, offs=offsets
        ),
        "out": lambda: torch.ops.aten._scaled_grouped_mm_v2.out(
            x, weights.mT, [x_scale], [1], [], [scales], [1], [], offsets, out=wanted.new_empty(ROWS, 32)
        ),
    }[form]
    with kmint.batch_invariant():
        assert same_bits(run(), wanted.flatten(0, 1))
