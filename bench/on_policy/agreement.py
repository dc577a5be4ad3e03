"""Counts the sampled tokens whose log-probability in a deterministic engine is not the patched model's.

    KMINT_OPS=all python agreement.py MODEL [--server sglang|vllm] [--tp N] [--ep N] [--engine JSON]

MODEL is a checkpoint's folder, or a family of checkpoints.py, which then writes a small random one. With more
than one rank, add `all_reduce` to KMINT_OPS. `--engine` holds more settings for the engine. The exit status
is 1 if any bit differs.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import checkpoints
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import kmint

PROMPT_TOKENS = [1, 2, 7, 33, 64, 127, 128, 129, 300, 511, 777, 1024, 1500, 2047, 2500, 3000] * 2
NEW_TOKENS, TEMPERATURE = 64, 0.7


# For each prompt, its new tokens with their log-probabilities.
Drawn = list[list[tuple[int, float]]]


def drawn_by_sglang(
    folder: str, prompts: list[list[int]], tp: int, ep: int, settings: dict[str, object]
) -> Drawn:
    import sglang

    engine = sglang.Engine(
        model_path=folder,
        enable_deterministic_inference=True,
        attention_backend="fa3",
        skip_tokenizer_init=True,
        tp_size=tp,
        ep_size=ep,
        **settings,
    )
    try:
        sampling = {"temperature": TEMPERATURE, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        each = [sampling | {"sampling_seed": seed} for seed in range(len(prompts))]
        answers = engine.generate(input_ids=prompts, sampling_params=each, return_logprob=True)
    finally:
        engine.shutdown()
    return [
        [(token, log) for log, token, _ in answer["meta_info"]["output_token_logprobs"]] for answer in answers
    ]


def drawn_by_vllm(
    folder: str, prompts: list[list[int]], tp: int, ep: int, settings: dict[str, object]
) -> Drawn:
    if ep not in (1, tp):
        raise SystemExit("in vLLM, --ep must be 1 or equal --tp")
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    from vllm import LLM, SamplingParams

    engine = LLM(
        folder,
        logprobs_mode="processed_logprobs",  # by default they are those before the temperature
        skip_tokenizer_init=True,
        tensor_parallel_size=tp,
        enable_expert_parallel=ep > 1,
        **{"gpu_memory_utilization": 0.3} | settings,
    )
    sampling = {"temperature": TEMPERATURE, "max_tokens": NEW_TOKENS, "ignore_eos": True, "detokenize": False}
    each = [SamplingParams(**sampling, seed=seed, logprobs=0) for seed in range(len(prompts))]
    answers = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], each, use_tqdm=False)
    replies = (
        zip(answer.outputs[0].token_ids, answer.outputs[0].logprobs, strict=True) for answer in answers
    )
    return [[(token, logs[token].logprob) for token, logs in reply] for reply in replies]


SERVERS = {"sglang": drawn_by_sglang, "vllm": drawn_by_vllm}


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
    parser.add_argument("model", help=f"a checkpoint's folder, or one of {', '.join(checkpoints.FAMILIES)}")
    parser.add_argument("--server", choices=SERVERS, default="sglang")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--ep", type=int, default=1)
    parser.add_argument("--engine", type=json.loads, default={})
    options = parser.parse_args()
    if options.model not in checkpoints.FAMILIES and not Path(options.model).is_dir():
        parser.error(f"{options.model} is neither a family nor a folder")
    with tempfile.TemporaryDirectory() as scratch:
        folder = scratch if options.model in checkpoints.FAMILIES else options.model
        if folder == scratch:
            checkpoints.write(options.model, Path(folder))
        torch.manual_seed(0)
        vocabulary = AutoConfig.from_pretrained(folder).vocab_size
        prompts = [torch.randint(3, vocabulary, (count,)).tolist() for count in PROMPT_TOKENS]
        drawn = SERVERS[options.server](folder, prompts, options.tp, options.ep, options.engine)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda().train()

    texts = [prompt + [token for token, _ in row] for prompt, row in zip(prompts, drawn, strict=True)]
    served = torch.tensor([[log for _, log in row] for row in drawn], device="cuda")
    print(f"the median log-probability is {served.median():.2f}")
    # With several ranks, the model of one rank shows that the comparison can fail.
    for tp, ep in dict.fromkeys([(1, 1), (options.tp, options.ep)]):
        errors = (scored(kmint.patch_model(model, tp=tp, ep=ep), texts) - served).abs()
        print(
            f"{options.model} on {options.server} tp={options.tp} ep={options.ep}, "
            f"patch_model tp={tp} ep={ep}: "
            f"{errors.count_nonzero()} of {errors.numel()} differ, by up to {errors.max():.2g}"
        )
    if errors.any():
        print("by prompt:", errors.count_nonzero(1).tolist())
        sys.exit(1)


if __name__ == "__main__":
    main()
