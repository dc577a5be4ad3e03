"""Measures all of Llama-3.1-8B behind SGLang's HTTP server, with SGLang's own serving benchmark.

    python throughput.py [RUN...]

A run is a mode of SGLang, and after a plus, a value of KMINT_OPS. The weights are random, and the prompts are
2000 random tokens, with 500 out. One server runs at a time, and takes 60 GB. Run it with --layers 2 first:
SGLang compiles some kernels when it first meets a batch size, which would count as serving time.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import forking
import tokenizers
import transformers
from models import MODELS, write_config
from server import HOST, Server, started, words

RUNS = ["normal", "deterministic+all", "deterministic"]
CONCURRENCIES = (1, 16, 128)


def write_tokenizer(folder: str) -> None:
    """A word for each token, so that the server detokenises as it would for a real model."""
    vocabulary = {f"w{token}": token for token in range(MODELS["llama"]["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2").save_pretrained(folder)


def tokens_a_second(server: Server, concurrency: int, options: argparse.Namespace) -> float:
    log = server.log.with_suffix(f".{concurrency}.log")
    results, requests = log.with_suffix(".jsonl"), options.waves * concurrency
    traffic = {
        "host": HOST,
        "port": server.port,
        "dataset-name": "random-ids",
        "tokenize-prompt": True,
        "random-input-len": options.prompt,
        "random-output-len": options.output,
        "random-range-ratio": 1,
        "max-concurrency": concurrency,
        "num-prompts": requests,
        "flush-cache": True,
        "disable-tqdm": True,
        "output-file": results,
    }
    if not forking.run("sglang.benchmark.server_traffic", words(traffic), {}, log):
        raise RuntimeError(f"the benchmark failed; see {log}")
    result = json.loads(results.read_text().splitlines()[-1])
    if result["total_output_tokens"] != requests * options.output:
        raise RuntimeError(f"some requests failed; see {log}")
    return result["output_throughput"]


def warm_up(server: Server, options: argparse.Namespace) -> None:
    """The engine loads some kernels at their first call, and the benchmark warms up with only one request."""
    sampling = {"max_new_tokens": 2, "temperature": 0}
    for count in 2, 3, 5:
        prompts = [[10 * count + index] * options.prompt for index in range(count)]
        server.call("/generate", {"input_ids": prompts, "sampling_params": sampling})


def measure(run: str, model: str, options: argparse.Namespace) -> list[float]:
    mode, _, ops = run.partition("+")
    most, context = max(CONCURRENCIES), options.prompt + options.output + 16
    settings = {
        "model-path": model,
        "skip-tokenizer-init": False,
        "skip-server-warmup": False,
        "enable-deterministic-inference": mode == "deterministic",
        "max-running-requests": most,
        "max-total-tokens": most * context + 8192,
        "cuda-graph-config": {"decode": {"bs": [1, 8, 16, 32, 64, 96, most]}, "prefill": {"bs": [2048]}},
    }
    rates = []
    with started(settings, {"KMINT_OPS": ops}, options.logs / f"{run}.log") as server:
        warm_up(server, options)
        for concurrency in CONCURRENCIES:
            rates.append(tokens_a_second(server, concurrency, options))
            print(f"{run}, concurrency {concurrency}: {rates[-1]:.1f} output tokens a second", flush=True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", default=RUNS, help="the others are set against the first"
    )
    parser.add_argument("--waves", type=int, default=1, help="the requests, as a multiple of the concurrency")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=2000, help="tokens in")
    parser.add_argument("--output", type=int, default=500, help="tokens out")
    parser.add_argument("--logs", type=Path, help="a folder for the logs")
    options = parser.parse_args()
    options.logs = options.logs or Path(tempfile.mkdtemp(prefix="kmint-throughput-"))
    options.logs.mkdir(parents=True, exist_ok=True)
    model = write_config("llama", layers=options.layers)
    write_tokenizer(model)

    first, *others = options.runs
    baseline = measure(first, model, options)
    for run in others:
        ratios = [ours / theirs for ours, theirs in zip(measure(run, model, options), baseline, strict=True)]
        each, mean = ", ".join(f"{ratio:.3f}" for ratio in ratios), statistics.geometric_mean(ratios)
        print(f"{run} over {first}: {each}; geometric mean {mean:.3f}", flush=True)


if __name__ == "__main__":
    main()
