"""Five policy-gradient steps in which SGLang samples and `transformers` trains, with equal log-probabilities.

    KMINT_OPS=all python on_policy.py MODEL ['{"more": "settings for SGLang"}']

The reward is a toy: the share of even tokens.
"""

import json
import sys
import tempfile

import sglang
import torch
from transformers import AutoModelForCausalLM

import kmint

SAMPLES, NEW_TOKENS, TEMPERATURE = 16, 32, 0.7
PROMPT = list(range(100, 140))


def sample(engine: sglang.Engine, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """New tokens and their log-probabilities, each `[SAMPLES, NEW_TOKENS]`."""
    sampling = {"temperature": TEMPERATURE, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    each = [sampling | {"sampling_seed": step * SAMPLES + index} for index in range(SAMPLES)]
    answers = engine.generate(input_ids=[PROMPT] * SAMPLES, sampling_params=each, return_logprob=True)
    drawn = [answer["meta_info"]["output_token_logprobs"] for answer in answers]
    tokens, logs = (torch.tensor([[item[i] for item in row] for row in drawn], device="cuda") for i in (1, 0))
    return tokens, logs


def score(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    text = torch.cat([tokens.new_tensor([PROMPT] * SAMPLES), tokens[:, :-1]], 1)
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(text, logits_to_keep=NEW_TOKENS, use_cache=False).logits
    # Given a plain number, PyTorch would multiply by its reciprocal. The engine divides.
    logits = logits.float() / torch.tensor(TEMPERATURE, device="cuda")
    return logits.log_softmax(-1).gather(2, tokens.unsqueeze(2)).squeeze(2)


def main(path: str, settings: str = "{}") -> None:
    defaults = {"attention_backend": "fa3", "dtype": "bfloat16", "mem_fraction_static": 0.3}
    engine = sglang.Engine(
        model_path=path,
        enable_deterministic_inference=True,
        skip_tokenizer_init=True,
        **defaults | json.loads(settings),
    )
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).cuda().train()
    kmint.patch_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    for step in range(5):
        tokens, sampled = sample(engine, step)
        reward = (tokens % 2 == 0).float().mean(1, keepdim=True)
        with kmint.batch_invariant():
            trained = score(model, tokens)
            ratio = (trained - sampled).exp()
            (-ratio * (reward - reward.mean())).mean().backward()
        print(f"step {step}: reward {reward.mean():.3f}, ratio from {ratio.min():.9g} to {ratio.max():.9g}")
        assert torch.equal(trained, sampled)
        optimizer.step()
        optimizer.zero_grad()

        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            updated, message, *_ = engine.update_weights_from_disk(folder)
            assert updated, message
    engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
