"""Checks bits through the whole of SGLang's deterministic mode, over HTTP, with small random models.

    python check.py [CASE...] [--pack] [--checkpoint FOLDER]

Each case has a server of its own, with the prefix cache, chunked prefill and graphs on. Seeded requests run
alone, then together, and then a prefill scores their tokens again. The exit status is 1 if a case fails.
The cases named plain-... show what SGLang does without kmint, and cannot fail by their bits.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from models import prompts, write_config
from server import Server, started

LENGTHS = (1, 2, 7, 31, 64, 120, 127, 190, 250, 333, 500, 511, 640, 1020, 1500, 2040, 2500, 3000)
NEW_TOKENS = 10
GREEDY = {"temperature": 0}
# A prefill's scores have no temperature.
SAMPLINGS = ({"top_k": 50, "top_p": 0.9}, GREEDY, {}, {"top_p": 0.9}, GREEDY, {"min_p": 0.05})
OPTIONS = {
    "enable-deterministic-inference": True,
    "sleep-on-idle": True,
    "chunked-prefill-size": 1024,
    "context-length": 4096,
    "max-total-tokens": 32768,
    "max-running-requests": 24,
    "cuda-graph-config": {"decode": {"bs": [1, 4, 24]}, "prefill": {"bs": [64, 1024]}},
}
NO_GRAPHS = {"cuda-graph-config": {"decode": {"backend": "disabled"}, "prefill": {"backend": "disabled"}}}
# SGLang wakes cuBLAS up with this product, which no config implies.
START_UP_PRODUCT = '{"op": "gemm", "n": 16, "k": 16, "dtype": "f16", "b_layout": "row", "m": 16}'

# A token's id and its log-probability.
Step = tuple[int, float]


@dataclass
class Case:
    model: str | Path  # one of models.py, or the folder of a real checkpoint
    options: dict[str, object] = field(default_factory=dict)
    draft: str | None = None
    equal: tuple[str, ...] = ("together", "rescored")  # the comparisons in which nothing may differ
    # The most by which attention may differ from FlashAttention-3, over the norm of its result.
    tolerance: float = 0.01
    ops: str = "all,linear_4bit,moe_4bit"


def _eagle(algorithm: str, top_k: int) -> Case:
    options = {"algorithm": algorithm, "num-steps": 3, "eagle-topk": top_k, "num-draft-tokens": 4 * top_k}
    equal = ("together", "rescored", "unspeculated") if top_k == 1 else ("together",)
    speculation = {f"speculative-{name}": value for name, value in options.items()}
    return Case("small-llama", speculation, f"small-{algorithm.lower()}", equal)


CASES = {
    "llama": Case("small-llama"),
    "qwen": Case("small-qwen"),
    "gemma": Case("small-gemma"),
    "gpt-oss": Case("small-gpt-oss"),
    "deepseek": Case("small-deepseek"),
    # FlashAttention-3 rounds the query and the probabilities to FP8 too.
    "fp8-cache": Case("small-llama-fp8", {"kv-cache-dtype": "fp8_e4m3"}, tolerance=0.06),
    "awq": Case("small-awq"),
    "gptq-experts": Case("small-gptq"),
    "mxfp4": Case("small-mxfp4"),
    "nvfp4": Case("small-nvfp4"),
    "deepseek-mxfp4": Case("small-deepseek-mxfp4", {"moe-runner-backend": "marlin"}),
    "eagle": _eagle("EAGLE", 1),
    "eagle3": _eagle("EAGLE3", 1),
    "eagle-tree": _eagle("EAGLE", 4),
    "tensor-parallel": Case("small-llama", {"tp-size": 2, **NO_GRAPHS}),
    "expert-parallel": Case("small-qwen", {"tp-size": 2, "ep-size": 2, **NO_GRAPHS}),
    "lora-fp8": Case("small-llama-fp8", {"enable-lora": True, "lora-backend": "triton"}, equal=("together",)),
    # SGLang's linear attention has other bits in decode than in prefill, and in each cut into chunks.
    "hybrid": Case("small-hybrid", {"disable-radix-cache": True}, equal=()),
}
for _name in "llama", "qwen", "gemma", "gpt-oss", "deepseek", "fp8-cache":
    CASES[f"plain-{_name}"] = replace(CASES[_name], equal=(), ops="")


def write_adapter(folder: Path) -> Path:
    """A LoRA adapter for the small Llama's attention."""
    generator, rank, weights = torch.Generator().manual_seed(0), 16, {}
    widths = {"q_proj": 1024, "k_proj": 256, "v_proj": 256, "o_proj": 1024}
    for layer in range(4):
        for name, width in widths.items():
            for half, shape in ("A", (rank, 1024)), ("B", (width, rank)):
                key = f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{half}.weight"
                weights[key] = (0.05 * torch.randn(shape, generator=generator)).bfloat16()
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(widths)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def requests_of(case: Case) -> list[dict[str, Any]]:
    """Every third prompt begins with the same tokens. With a draft, only the greedy ones are sent."""
    (common,), requests = prompts(1, max(LENGTHS)), []
    for index, length in enumerate(LENGTHS):
        shared, sampling = common[: 0 if index % 3 else length // 2], SAMPLINGS[index % len(SAMPLINGS)]
        request = {
            "input_ids": shared + prompts(1, length)[0][len(shared) :],
            "sampling_params": {"max_new_tokens": NEW_TOKENS + index // 2, "ignore_eos": True}
            | {"temperature": 1.0, "sampling_seed": index, **sampling},
        }
        if "enable-lora" in case.options:
            request["lora_path"] = "adapter"
        if sampling is GREEDY or not case.draft:
            requests.append(request)
    return requests


def _steps(rows: list[list[Any]]) -> list[Step]:
    return [(token, log_probability) for log_probability, token, _ in rows]


def run_requests(server: Server, requests: list[dict[str, Any]]) -> dict[str, Any]:
    """Each request's steps when it runs alone, together with the others, and as a prompt."""
    verifications = []

    def generate(request: dict[str, Any]) -> list[Step]:
        reply = server.generate(**request, return_logprob=True)
        verifications.append((reply["completion_tokens"], reply.get("spec_verify_ct", 0)))
        return _steps(reply["output_token_logprobs"])

    def rescore(request: dict[str, Any], steps: list[Step]) -> list[Step]:
        prompt = request["input_ids"]
        whole = {
            "input_ids": prompt + [token for token, _ in steps],
            "sampling_params": {"max_new_tokens": 1},
        }
        reply = server.generate(**request | whole, return_logprob=True, logprob_start_len=len(prompt) - 1)
        return _steps(reply["input_token_logprobs"][-len(steps) :])

    runs: dict[str, Any] = {"alone": [generate(request) for request in requests]}
    with ThreadPoolExecutor(len(requests)) as pool:
        server.empty_prefix_cache()
        runs["together"] = list(pool.map(generate, requests))
        server.empty_prefix_cache()
        runs["rescored"] = list(pool.map(rescore, requests, runs["alone"]))
    tokens, passes = map(sum, zip(*verifications, strict=True))
    return runs | {"tokens_per_verification": tokens / passes if passes else None}


def bake(options: dict[str, Any], pack: Path) -> dict[str, str]:
    """Makes a pack from the configs alone, and returns the variables under which nothing else may be used."""
    command = ["kmint", "pack", "--target", "h100", "-o", str(pack)]
    for theirs, ours in (
        ("model-path", "model"),
        ("speculative-draft-model-path", "model"),
        ("tp-size", "tp"),
        ("ep-size", "ep"),
        ("kv-cache-dtype", "kv-cache-dtype"),
    ):
        command += [f"--{ours}", str(options[theirs])] if theirs in options else []
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    baked = subprocess.run(command, env=without_gpu, check=False, capture_output=True, text=True)
    if baked.returncode:
        raise RuntimeError(baked.stderr)
    return {
        "KMINT_PACKS": str(pack),
        "KMINT_COMPILE": "never",
        "KMINT_CACHE": str(pack.with_suffix(".cache")),
    }


def run(name: str, folder: Path, from_pack: bool) -> dict[str, Any]:
    case, own = CASES[name], tempfile.mkdtemp(prefix="kmint-check-")
    model = case.model if isinstance(case.model, Path) else write_config(case.model, own)
    options = OPTIONS | case.options | {"model-path": model}
    if case.draft:
        options["speculative-draft-model-path"] = write_config(case.draft, own)
    if "enable-lora" in options:
        options["lora-paths"] = f"adapter={write_adapter(Path(own, 'adapter'))}"
    variables = {"KMINT_OPS": case.ops, "COMPARE_ATTENTION": case.ops and "1"}
    if from_pack:
        variables |= bake(options, Path(own, "model.pack"))
    with started(options, variables, folder / f"{name}.log") as server:
        runs = run_requests(server, requests_of(case))
        return runs | {"log": server.log.read_text(errors="replace"), "from_pack": from_pack}


def judge(case: Case, runs: dict[str, Any]) -> tuple[list[str], list[str]]:
    """What was found, and the part of it that is wrong."""
    findings: dict[str, bool] = {}
    alone = [step for steps in runs["alone"] for step in steps]
    for name in "together", "rescored", "unspeculated":
        if name in runs:
            other = [step for steps in runs[name] for step in steps]
            count = sum(ours != theirs for ours, theirs in zip(alone, other, strict=True))
            equal = sum(ours == theirs for ours, theirs in zip(runs["alone"], runs[name], strict=True))
            counts = (
                f"{count} of {len(alone)} tokens differ, and {equal} of {len(runs[name])} requests are equal"
            )
            findings[f"{name}: {counts}"] = count == 0 or name not in case.equal
    # Equal results would prove nothing if the model gave the same few, or if no draft were ever accepted.
    distinct = len({log_probability for _, log_probability in alone})
    findings[f"{distinct} distinct log-probabilities"] = distinct > len(alone) // 2
    if case.draft:
        rate = runs["tokens_per_verification"]
        findings[f"{rate:.2f} tokens per verification"] = rate > 1.15
    if errors := [float(error) for error in re.findall(r"attention differs by (nan|[\d.e-]+)", runs["log"])]:
        close = all(error <= case.tolerance for error in errors)
        findings[f"attention within {max(errors):.4f} of FlashAttention-3"] = close
    for line in dict.fromkeys(re.findall(r"kmint in SGLang \S+ (took .*)", runs["log"])):
        findings[line] = "could not be surveyed" not in line
    if case.ops and "kmint in SGLang" not in runs["log"]:
        findings["the plug-in did not start"] = False
    if missing := runs["log"].count("could not load every kernel"):
        findings[f"{missing} entries did not load"] = False
    if runs["from_pack"]:
        missed = set(re.findall(r"falling back to .* because (\{.*?\})", runs["log"])) - {START_UP_PRODUCT}
        findings[f"from a pack, with {len(missed)} fallbacks {' '.join(sorted(missed))}".strip()] = not missed
    return list(findings), [finding for finding, is_right in findings.items() if not is_right]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all, or some of {', '.join(CASES)}")
    parser.add_argument("--pack", action="store_true", help="start from packs, under KMINT_COMPILE=never")
    parser.add_argument("--checkpoint", type=Path, help="a real model's folder, for the case `checkpoint`")
    parser.add_argument("--jobs", type=int, default=6, help="the most servers at a time; each takes 5 GB")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    arguments = parser.parse_args()
    if arguments.checkpoint:
        CASES["checkpoint"] = Case(arguments.checkpoint, {"load-format": "auto"})
    names = arguments.cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    needs_baseline = any("unspeculated" in CASES[name].equal for name in names)
    names = list(dict.fromkeys(["llama"] * needs_baseline + names))
    folder = arguments.logs or Path(tempfile.mkdtemp(prefix="kmint-check-"))
    folder.mkdir(parents=True, exist_ok=True)

    def passes(name: str) -> bool:
        case = CASES[name]
        try:
            runs = servers[name].result()
            if "unspeculated" in case.equal:
                plain = zip(requests_of(CASES["llama"]), servers["llama"].result()["alone"], strict=True)
                greedy = requests_of(case)
                runs["unspeculated"] = [steps for request, steps in plain if request in greedy]
            findings, wrong = judge(case, runs)
        except Exception as error:
            findings = wrong = [repr(error)]
        lines = (f"  {'WRONG' if finding in wrong else '     '} {finding}\n" for finding in findings)
        print(f"{name}: {'FAILED' if wrong else 'passed'}\n{''.join(lines)}", end="", flush=True)
        return not wrong

    with ThreadPoolExecutor(arguments.jobs) as pool, ThreadPoolExecutor(len(names)) as judges:
        servers = {
            name: pool.submit(run, name, folder, arguments.pack and bool(CASES[name].ops)) for name in names
        }
        passed = list(judges.map(passes, names))
    print(f"{sum(passed)} of {len(names)} cases passed. The logs are in {folder}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
