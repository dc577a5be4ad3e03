"""Counts the sampled tokens whose log-probability in deterministic SGLang is not the patched model's.

    KMINT_OPS=all python agreement.py FAMILY [--tp N] [--ep N] [--engine JSON]

With more than one rank, add `all_reduce` to KMINT_OPS. `--engine` holds more settings for SGLang. The exit
status is 1 if any bit differs.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import checkpoints
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import kmint

PROMPT_TOKENS = [1, 2, 7, 33, 64, 127, 128, 129, 300, 511, 777, 1024, 1500, 2047, 2500, 3000] * 2
NEW_TOKENS, TEMPERATURE = 64, 0.7


def sampled(
    folder: str, prompts: list[list[int]], settings: dict[str, object]
) -> tuple[list[list[int]], Tensor]:
    """Each prompt with its new tokens, and their log-probabilities."""
    import sglang

    engine = sglang.Engine(
        model_path=folder,
        enable_deterministic_inference=True,
        attention_backend="fa3",
        skip_tokenizer_init=True,
        **settings,
    )
    try:
        sampling = {"temperature": TEMPERATURE, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        each = [sampling | {"sampling_seed": seed} for seed in range(len(prompts))]
        answers = engine.generate(input_ids=prompts, sampling_params=each, return_logprob=True)
    finally:
        engine.shutdown()
    drawn = [answer["meta_info"]["output_token_logprobs"] for answer in answers]
    texts = [prompt + [token for _, token, _ in row] for prompt, row in zip(prompts, drawn, strict=True)]
    return texts, torch.tensor([[log for log, _, _ in row] for row in drawn], device="cuda")


def scored(model: torch.nn.Module, texts: list[list[int]]) -> Tensor:
    """The new tokens' log-probabilities, from one training forward pass over all the texts, packed."""
    tokens = torch.tensor([token for text in texts for token in text], device="cuda")
    positions = torch.cat([torch.arange(len(text)) for text in texts]).cuda()
    ends = torch.tensor([len(text) for text in texts]).cumsum(0)
    rows = (ends[:, None] - NEW_TOKENS - 1 + torch.arange(NEW_TOKENS)).flatten().cuda()
    with kmint.batch_invariant():
        logits = model(
            tokens[None], position_ids=positions[None], logits_to_keep=rows, use_cache=False
        ).logits[0]
        logs = (logits.float() / torch.tensor(TEMPERATURE, device="cuda")).log_softmax(-1)
    return logs.gather(1, tokens[rows + 1, None]).view(len(texts), NEW_TOKENS).detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=checkpoints.FAMILIES)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--ep", type=int, default=1)
    parser.add_argument("--engine", type=json.loads, default={})
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write(options.family, Path(folder))
        prompts = [torch.randint(3, checkpoints.VOCABULARY, (count,)).tolist() for count in PROMPT_TOKENS]
        texts, served = sampled(
            folder, prompts, {"tp_size": options.tp, "ep_size": options.ep} | options.engine
        )
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda().train()

    print(f"the median log-probability is {served.median():.2f}")
    # With several ranks, the model of one rank shows that the comparison can fail.
    for tp, ep in dict.fromkeys([(1, 1), (options.tp, options.ep)]):
        errors = (scored(kmint.patch_model(model, tp=tp, ep=ep), texts) - served).abs()
        print(
            f"{options.family} on SGLang tp={options.tp} ep={options.ep}, patch_model tp={tp} ep={ep}: "
            f"{errors.count_nonzero()} of {errors.numel()} differ, by up to {errors.max():.2g}"
        )
    if errors.any():
        print("by prompt:", errors.count_nonzero(1).tolist())
        sys.exit(1)


if __name__ == "__main__":
    main()
