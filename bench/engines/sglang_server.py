"""Sends seeded requests through the whole of SGLang, alone and then together, and counts the equal ones.

KMINT_OPS=all python sglang_server.py qwen deterministic
"""

import json
import os

import sglang
import sglang_setup
from models import prompts

REQUESTS = 24
SAMPLINGS = [
    {"top_k": 50, "top_p": 0.9},
    {"top_p": 0.9},
    {},
    {"min_p": 0.05},
    {"temperature": 0},
    {"top_k": 5},
]


def main() -> None:
    parser = sglang_setup.parser(__doc__)
    parser.add_argument(
        "--set", type=json.loads, default={}, metavar="JSON", help="more of SGLang's settings"
    )
    options = parser.parse_args()
    inputs = [prompts(1, 3 + 13 * index)[0] for index in range(REQUESTS)]
    samplings = [
        {"temperature": 0.8, "sampling_seed": index, "max_new_tokens": 12 + index, "ignore_eos": True}
        | SAMPLINGS[index % len(SAMPLINGS)]
        for index in range(REQUESTS)
    ]
    with sglang.Engine(**sglang_setup.settings(options) | options.set) as engine:

        def generate(which: slice) -> list[list[list[float]]]:
            """For each request, its tokens' log-probabilities and ids."""
            replies = engine.generate(
                input_ids=inputs[which], sampling_params=samplings[which], return_logprob=True
            )
            return [[step[:2] for step in reply["meta_info"]["output_token_logprobs"]] for reply in replies]

        alone = [generate(slice(index, index + 1))[0] for index in range(REQUESTS)]
        together = generate(slice(None))

    pairs = list(zip(alone, together, strict=True))
    run = {
        "engine": "sglang",
        "model": options.model,
        "mode": options.mode,
        "kmint": os.getenv("KMINT_OPS", ""),
    }
    results = {
        "requests": REQUESTS,
        "same_tokens": sum([token for _, token in a] == [token for _, token in b] for a, b in pairs),
        "same_tokens_and_log_probabilities": sum(a == b for a, b in pairs),
        "distinct_tokens": len({token for steps in alone for _, token in steps}),
    }
    print(json.dumps(run | results), flush=True)


if __name__ == "__main__":
    main()
