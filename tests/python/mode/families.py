"""Six families of unmodified transformers models, and the ways of running one prompt through them.

As a program it prints the share of the prompt's logits that each way changes, with and without the mode:

    python tests/python/mode/families.py [TOKENS]
"""

import sys

import torch
import transformers

import kmint

FAMILIES = ("llama", "qwen3", "qwen3_moe", "mixtral", "gemma3_text", "gpt2")
VOCABULARY = 5003
NEW_TOKENS = 6


def build(family, device, hidden=1024, attention=None):
    """Two layers in BF16, with random weights, no dropout, and the default attention and experts.

    The families share their layers' shapes where they can, so that there are few kernels to compile.
    """
    heads = {"gemma3_text": 4, "gpt2": 16}.get(family, 8)
    sizes = {"hidden_size": hidden, "num_attention_heads": heads}
    if family == "gpt2":
        sizes |= {"n_inner": hidden, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": hidden, "num_key_value_heads": heads // 4, "head_dim": hidden // heads}
    if family == "qwen3_moe":
        sizes |= {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": hidden}
    if family == "gemma3_text":
        sizes |= {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=2,
        vocab_size=VOCABULARY,
        max_position_embeddings=4096,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=None,
        **sizes,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
    return model.eval()


def prompts_around(tokens, device):
    """The prompt under test comes second. No padding is a multiple of 16."""
    lengths = tokens + 61, tokens, 37, tokens + 151
    return [torch.randint(2, VOCABULARY, (length,), device=device) for length in lengths]


def padded(prompts, side):
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generated(model, prompts, **options):
    """The second prompt's new tokens, and the FP32 logits that each was chosen from."""
    result = model.generate(
        **padded(prompts, "left"),
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
        suppress_tokens=[0],
        **options,
    )
    return result.sequences[1, -NEW_TOKENS:], torch.stack(result.logits)[:, 1]


@torch.no_grad()
def alone(model, prompt):
    return model(prompt[None], use_cache=False).logits[0]


# Each way returns two tensors that must be equal.


@torch.no_grad()
def right_padded(model, prompts):
    return model(**padded(prompts, "right")).logits[1, : len(prompts[1])], alone(model, prompts[1])


@torch.no_grad()
def left_padded(model, prompts):
    batch = padded(prompts, "left")
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return model(**batch, position_ids=positions).logits[1, -len(prompts[1]) :], alone(model, prompts[1])


@torch.no_grad()
def packed(model, prompts):
    other, prompt = prompts[2], prompts[1]
    positions = torch.cat([torch.arange(len(x), device=x.device) for x in (other, prompt)])
    logits = model(torch.cat([other, prompt])[None], position_ids=positions[None], use_cache=False).logits
    return logits[0, len(other) :], alone(model, prompt)


@torch.no_grad()
def chunked(model, prompts):
    cache = transformers.DynamicCache(config=model.config)
    chunks = prompts[1][None].split(len(prompts[1]) // 3 + 3, 1)
    logits = [model(chunk, past_key_values=cache).logits[0] for chunk in chunks]
    return torch.cat(logits), alone(model, prompts[1])


def kv_cache(model, prompts, **options):
    tokens, logits = generated(model, prompts, do_sample=False, **options)
    return logits, alone(model, torch.cat([prompts[1], tokens[:-1]]))[-NEW_TOKENS:].float()


def static_cache(model, prompts):
    return kv_cache(model, prompts, cache_implementation="static", disable_compile=True)


def training(model, prompts):
    """The sampler's log-probabilities, and those of a trainer that pads the finished texts on the right."""
    tokens, logits = generated(model, prompts, do_sample=True, top_k=50, top_p=0.9)
    text = torch.cat([prompts[1], tokens])
    trained = model.train()(**padded([prompts[3], prompts[2], text], "right"), use_cache=False).logits
    model.eval()
    assert trained.requires_grad
    end = len(text) - 1
    return logits.log_softmax(-1), trained[2, end - NEW_TOKENS : end].float().log_softmax(-1)


WAYS = (right_padded, left_padded, packed, chunked, kv_cache, static_cache, training)


def shares_that_differ(model, prompts):
    """For each way, the share of its values that differ."""
    results = {way.__name__: way(model, prompts) for way in WAYS}
    return {name: float((x != y).float().mean()) for name, (x, y) in results.items()}


def main(tokens=150):
    print("family", "attention", "mode", *(way.__name__ for way in WAYS), sep="\t")
    for family, attention in [*((family, "sdpa") for family in FAMILIES), ("llama", "eager")]:
        torch.manual_seed(0)
        model, prompts = build(family, "cuda", attention=attention), prompts_around(tokens, "cuda")
        for enabled in (False, True):
            with kmint.batch_invariant(enabled):
                shares = shares_that_differ(model, prompts).values()
            print(
                family,
                attention,
                enabled,
                *(f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}" for share in shares),
                sep="\t",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
