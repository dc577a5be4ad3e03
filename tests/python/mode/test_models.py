"""Unmodified transformers models give a prompt the same logits however it is run."""

import pytest
import torch

import kmint

from . import families

EXPERT_KERNELS = {"grouped_matmul", "row_sum"}
OWN_KERNELS = {
    **dict.fromkeys(("llama", "qwen3", "gemma3_text"), frozenset({"row_sum"})),
    **dict.fromkeys(("qwen3_moe", "mixtral"), EXPERT_KERNELS),
    "gpt2": {"layer_norm"},
}


@pytest.mark.filterwarnings("error:kmint.batch_invariant")
@pytest.mark.parametrize("family", families.FAMILIES)
def test_no_bit_depends_on_the_batch(device, calls, family):
    """The stand-ins are slow, so on the CPU this takes a narrow model and a short prompt."""
    model = families.build(family, device, hidden=1024 if device == "cuda" else 64)
    for tokens in (150, 3000) if device == "cuda" else (110,):
        prompts = families.prompts_around(tokens, device)
        stock, stock_alone = families.left_padded(model, prompts)
        assert device == "cpu" or not torch.equal(stock, stock_alone), "the model must vary without the mode"
        with kmint.batch_invariant():
            shares = families.shares_that_differ(model, prompts)
            logits = families.alone(model, prompts[1])
        assert shares == dict.fromkeys(shares, 0.0), f"at {tokens} tokens"
        # One rounding can send a token to another expert, so this takes the median over the tokens.
        errors = (logits - stock_alone).float().norm(dim=1) / stock_alone.float().norm(dim=1)
        assert errors.median() < 0.02
    assert {op for op, _ in calls} >= {"gemm", "attention", "softmax", "cumsum"} | OWN_KERNELS[family]


@pytest.mark.gpu
def test_eager_attention_keeps_its_bits_where_no_key_moves():
    model, prompts = families.build("llama", "cuda", attention="eager"), families.prompts_around(150, "cuda")
    with kmint.batch_invariant():
        assert torch.equal(*families.right_padded(model, prompts))
        assert torch.equal(*families.chunked(model, prompts))


@pytest.mark.gpu
@pytest.mark.parametrize("family", families.FAMILIES)
def test_gradients_are_pytorchs_within_rounding(family):
    model, batch = (
        families.build(family, "cuda").train(),
        families.padded(families.prompts_around(150, "cuda"), "left"),
    )
    labels = batch["input_ids"].masked_fill(
        batch["attention_mask"].roll(1, 1) * batch["attention_mask"] == 0, -100
    )

    def gradient():
        loss = model(**batch, labels=labels).loss
        return torch.cat([x.flatten().float() for x in torch.autograd.grad(loss, list(model.parameters()))])

    stock = gradient()
    with kmint.batch_invariant():
        routed = gradient()
    # Experts' gradients also differ by the tokens that a rounding sends elsewhere.
    assert (routed - stock).norm() < (0.2 if family in ("qwen3_moe", "mixtral") else 0.03) * stock.norm()
