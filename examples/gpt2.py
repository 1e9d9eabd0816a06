"""GPT-2, with its published weights, on `intent.nn`: perplexity, next tokens and greedy generation.

Needs the `peers` extra, for the tokenizer and the download.
"""

import argparse
import dataclasses
import functools
import json
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

from intent import nn

PIECE = 32
"""A prompt enters the cache in pieces of this length, so that every prompt runs the same program."""
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    weights: dict[str, jax.Array]
    layers: int = dataclasses.field(metadata={"static": True})
    heads: int = dataclasses.field(metadata={"static": True})

    @property
    def context(self) -> int:
        return len(self.weights["wpe.weight"])


def fetch(source: str, name: str) -> str:
    """A file from a folder, or from a model on the Hugging Face hub."""
    if pathlib.Path(source).is_dir():
        return str(pathlib.Path(source, name))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(source, name)


def load_model(source: str) -> Model:
    config = json.loads(pathlib.Path(fetch(source, "config.json")).read_text())
    stored = load_file(fetch(source, "model.safetensors"))
    # Checkpoints also store each layer's causal mask, under the name of a bias.
    names = [name for name in stored if not name.endswith((".attn.bias", ".attn.masked_bias"))]
    weights = {name.removeprefix("transformer."): jnp.asarray(stored[name], jnp.float32) for name in names}
    return Model(weights, config["n_layer"], config["n_head"])


def load_tokenizer(source: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(fetch(source, "tokenizer.json"))


def hidden_states(model: Model, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
    """The last layer's states for `tokens` [B, N]. `attend(layer, q, k, v)` works on [B, N, H, D]."""
    weights = model.weights

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-5, algorithm="stable")
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for layer in range(model.layers):
        at = f"h.{layer}"
        qkv = linear(f"{at}.attn.c_attn", norm(f"{at}.ln_1", x)).reshape(*tokens.shape, 3 * model.heads, -1)
        x += linear(f"{at}.attn.c_proj", attend(layer, *jnp.split(qkv, 3, axis=2)).reshape(x.shape))
        x += linear(f"{at}.mlp.c_proj", jax.nn.gelu(linear(f"{at}.mlp.c_fc", norm(f"{at}.ln_2", x))))
    return norm("ln_f", x)


@jax.jit
def read(model: Model, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean loss of a text, and the likeliest token after each of its prefixes."""

    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return nn.dot_product_attention(q, k, v, is_causal=True)

    states, words = hidden_states(model, tokens[None], jnp.arange(len(tokens)), attend)[0], model.weights["wte.weight"]
    return nn.linear_cross_entropy(states[:-1], words, tokens[1:]).mean(), (states @ words.T).argmax(axis=1)


@functools.partial(jax.jit, donate_argnames="cache")
def advance(model: Model, cache: Cache, tokens: jax.Array, start: int, count: int) -> tuple[Cache, jax.Array]:
    """Put `tokens` in the cache at `start`, and choose what follows the first `count` of them."""

    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        pairs = zip(cache[layer], (k, v))
        cache[layer] = tuple(
            jax.lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), start, 2) for old, new in pairs
        )
        lengths = jnp.full(1, start + len(tokens))
        return nn.decode_attention(q.swapaxes(1, 2), *cache[layer], lengths).swapaxes(1, 2)

    states = hidden_states(model, tokens[None], start + jnp.arange(len(tokens)), attend)
    return cache, (model.weights["wte.weight"] @ states[0, count - 1]).argmax()


def generate(model: Model, prompt: Sequence[int], count: int) -> list[int]:
    """The `count` greedy tokens after a prompt."""
    width = model.weights["wte.weight"].shape[1] // model.heads
    shape = (1, model.heads, math.ceil(model.context / PIECE) * PIECE, width)
    cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(model.layers)]
    for start in range(0, len(prompt), PIECE):
        piece = np.array(prompt[start : start + PIECE], np.int32)
        cache, token = advance(model, cache, np.pad(piece, (0, PIECE - len(piece))), start, len(piece))
    chosen = [int(token)]
    while len(chosen) < count:
        cache, token = advance(model, cache, np.array(chosen[-1:], np.int32), len(prompt) + len(chosen) - 1, 1)
        chosen.append(int(token))
    return chosen[:count]


def with_transformers(source: str, tokens: Sequence[int], count: int) -> tuple[float, list[int], list[int]]:
    """What `read` and `generate` should give."""
    import torch
    from transformers import GPT2LMHeadModel

    model, ids = GPT2LMHeadModel.from_pretrained(source).eval(), torch.tensor([list(tokens)])
    with torch.no_grad():
        result = model(ids, labels=ids)
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    generated = model.generate(ids, max_new_tokens=count, **settings)[0, len(tokens) :].tolist() if count else []
    return float(result.loss), result.logits[0].argmax(1).tolist(), generated


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="The quickest way to learn a new language is to")
    parser.add_argument("--file", type=argparse.FileType(encoding="utf-8"), help="read the text from a file")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--generate", type=int, default=24, metavar="TOKENS")
    parser.add_argument("--compare", action="store_true", help="check the results against transformers")
    args = parser.parse_args(argv)
    model, tokenizer = load_model(args.model), load_tokenizer(args.model)
    tokens = tokenizer.encode(args.file.read() if args.file else args.text).ids
    if args.generate < 0:
        parser.error("--generate cannot be negative")
    if not 2 <= len(tokens) <= model.context - args.generate:
        parser.error(f"the text has {len(tokens)} tokens, and needs from 2 to {model.context - args.generate}")

    loss, choices = read(model, jnp.array(tokens))
    print(f"{len(tokens)} tokens, perplexity {math.exp(loss):.4f}")
    for token, choice in list(zip(tokens, choices.tolist()))[-8:]:
        print(f"  after {tokenizer.decode([token])!r:16} comes {tokenizer.decode([choice])!r}")
    generated = generate(model, tokens, args.generate)
    print(f"it goes on: {tokenizer.decode(generated)!r}")

    if args.compare:
        their_loss, their_choices, their_text = with_transformers(args.model, tokens, args.generate)
        same = int(np.equal(choices, their_choices).sum())
        print(f"transformers: perplexity {math.exp(their_loss):.4f}, {same} of {len(tokens)} next tokens the same")
        print(f"transformers goes on {'in the same way' if their_text == generated else 'differently'}")
        if not (math.isclose(loss, their_loss, rel_tol=1e-4) and same == len(tokens) and their_text == generated):
            raise SystemExit("the results differ")


if __name__ == "__main__":
    main()
