"""A model of the Llama family answers a prompt, with weights in f32, bf16, int8 or int4.

Needs the `peers` extra, for the tokenizer, the download, and finding a checkpoint's files.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import pathlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from safetensors import SafetensorError
from safetensors.numpy import load_file

import intent
import intent.language as I
from intent import nn, ops

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = ("f32", "bf16", "int8", "int4")
PIECE = 128
"""A prompt enters the cache in pieces of this length, so that every prompt runs the same program."""
BURST = 4
"""Tokens from one call. A call with hundreds of arrays takes JAX a millisecond."""
PANEL = 64
"""Float weights are stored in panels of this many outputs, so that a token reads them from first to last."""
Cache = tuple[jax.Array, jax.Array]


class Refusal(Exception):
    """Something that the user can mend."""


@dataclasses.dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    context: int
    epsilon: float
    frequencies: tuple[float, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    embedding: jax.Array
    blocks: list[dict[str, Any]]
    norm: jax.Array
    head: Any
    sizes: Sizes = dataclasses.field(metadata={"static": True})


# Reading a checkpoint


@contextlib.contextmanager
def reading(path: pathlib.Path) -> Iterator[pathlib.Path]:
    if not path.is_file():
        raise Refusal(f"{path} is missing")
    try:
        yield path
    except KeyError as error:
        raise Refusal(f"{path} lacks {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise Refusal(f"{path} is damaged: {error}") from None


def weight_files(folder: pathlib.Path, config: dict[str, Any]) -> list[pathlib.Path]:
    """Those that `transformers` reads: the file that the configuration names, the single one, or an index's shards."""
    from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, hub

    present = (name for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME) if (folder / name).is_file())
    name = config.get("transformers_weights") or next(present, SAFE_WEIGHTS_NAME)
    if not name.endswith(".index.json"):
        return [folder / name]
    with reading(folder / name):
        return [pathlib.Path(shard) for shard in hub.get_checkpoint_shard_files(folder, folder / name)[0]]


def folder_of(source: str) -> pathlib.Path:
    """A folder as it is, or a model of the Hugging Face hub."""
    if pathlib.Path(source).is_dir():
        return pathlib.Path(source)
    from huggingface_hub import snapshot_download

    try:
        folder = pathlib.Path(snapshot_download(source, allow_patterns=["*.json", "*.jinja", "model.safetensors"]))
        files = weight_files(folder, json.loads((folder / "config.json").read_bytes()))
        return pathlib.Path(snapshot_download(source, allow_patterns=[str(path.relative_to(folder)) for path in files]))
    except Exception as error:  # the hub and the network fail in many ways, and each means the same
        raise Refusal(f"'{source}' is no folder, and the hub does not give it ({type(error).__name__})") from None


def frequencies_of(config: dict[str, Any], head_width: int) -> tuple[float, ...]:
    """How fast each pair of channels turns with the position."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base, kind = rope.get("rope_theta") or config.get("rope_theta", 1e4), rope.get("rope_type") or rope.get("type")
    frequencies = float(base) ** -(np.arange(0, head_width, 2) / head_width)
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / math.tau
        frequencies *= np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    elif kind not in (None, "default"):
        raise Refusal(f"this example has no rotary scaling of the type '{kind}'")
    return tuple(frequencies.tolist())


def read_sizes(config: dict[str, Any]) -> Sizes:
    needed = {"model_type": "llama", "hidden_act": "silu", "quantization_config": None, "is_causal": True}
    for name, value in needed.items():
        if config.get(name, value) != value:
            raise Refusal(f"this example runs checkpoints whose {name} is {value}, but this one's is {config[name]}")
    heads = config["num_attention_heads"]
    head_width = config.get("head_dim") or config["hidden_size"] // heads
    return Sizes(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        hidden=config["intermediate_size"],
        heads=heads,
        key_heads=config.get("num_key_value_heads") or heads,
        head_width=head_width,
        vocabulary=config["vocab_size"],
        context=config.get("max_position_embeddings", 2048),
        epsilon=config.get("rms_norm_eps", 1e-6),
        frequencies=frequencies_of(config, head_width),
    )


def full_name(name: str) -> str:
    """As `transformers` does, it takes the prefix `model.` where that is missing, or is there once too often."""
    bare = name.removeprefix("model.").removeprefix("model.")
    return bare if bare.startswith("lm_head.") else f"model.{bare}"


def read_checkpoint(folder: pathlib.Path) -> tuple[dict[str, Any], Sizes, dict[str, np.ndarray]]:
    with reading(folder / "config.json") as path:
        config = json.loads(path.read_bytes())
        sizes, files, stored = read_sizes(config), weight_files(folder, config), {}
    for path in files:
        with reading(path):
            stored |= {full_name(name): array for name, array in load_file(path).items()}
    return config, sizes, stored


def end_tokens(folder: pathlib.Path) -> list[int]:
    """Where `transformers` stops. The model's own configuration counts only if there is none for generation."""
    from transformers import GenerationConfig

    name = "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    with reading(folder / name):
        ends = GenerationConfig.from_pretrained(folder, name).eos_token_id
        return [] if ends is None else [int(token) for token in np.ravel(ends)]


def packed(weights: np.ndarray, form: str) -> Any:
    if form in ("int8", "int4"):
        return ops.quantize_weights(weights, bits=int(form[-1]))
    floats = weights.astype(jnp.bfloat16 if form == "bf16" else np.float32)
    padded = np.pad(floats, [(0, -len(weights) % PANEL), (0, 0)])
    return jnp.asarray(padded.reshape(-1, PANEL, weights.shape[1]).swapaxes(1, 2))


def load_model(folder: pathlib.Path, form: str) -> Model:
    config, sizes, stored = read_checkpoint(folder)
    width, queries, keys = sizes.width, sizes.heads * sizes.head_width, sizes.key_heads * sizes.head_width

    def tensor(name: str, *shape: int) -> np.ndarray:
        if name not in stored or stored[name].shape != shape:
            found = f"has the shape {list(stored[name].shape)}" if name in stored else "is missing"
            raise Refusal(f"the checkpoint in {folder} is damaged: '{name}' should be {list(shape)}, but {found}")
        if not np.isfinite(stored[name]).all():
            raise Refusal(f"the checkpoint in {folder} is damaged: '{name}' holds NaN or infinity")
        return stored[name]

    def gain(name: str) -> jax.Array:
        return jnp.asarray(tensor(f"{name}.weight", width), jnp.float32)

    def layer(prefix: str, inputs: int, **outputs: int) -> tuple[Any, Any]:
        """Projections of one input become one layer. It is its weights, and its bias or None."""
        weights = np.concatenate([tensor(f"{prefix}.{name}.weight", n, inputs) for name, n in outputs.items()])
        if not config.get("mlp_bias" if prefix.endswith("mlp") else "attention_bias"):
            return packed(weights, form), None
        bias = np.concatenate([tensor(f"{prefix}.{name}.bias", n) for name, n in outputs.items()])
        return packed(weights, form), jnp.asarray(bias, jnp.float32)

    blocks = [
        {
            "attention norm": gain(f"{at}.input_layernorm"),
            "qkv": layer(f"{at}.self_attn", width, q_proj=queries, k_proj=keys, v_proj=keys),
            "out": layer(f"{at}.self_attn", queries, o_proj=width),
            "mlp norm": gain(f"{at}.post_attention_layernorm"),
            "up": layer(f"{at}.mlp", width, gate_proj=sizes.hidden, up_proj=sizes.hidden),
            "down": layer(f"{at}.mlp", sizes.hidden, down_proj=width),
        }
        for at in (f"model.layers.{number}" for number in range(sizes.layers))
    ]
    tables = ["model.embed_tokens.weight", "lm_head.weight"]
    if config.get("tie_word_embeddings"):  # either stands in for the other, but a checkpoint with both keeps both
        tables = [name for name in tables if name in stored] or tables
    embedding, head = (tensor(name, sizes.vocabulary, width) for name in (tables[0], tables[-1]))
    # The head suffers most from four bits.
    return Model(jnp.asarray(embedding), blocks, gain("model.norm"), packed(head, form.replace("4", "8")), sizes)


def load_tokenizer(folder: pathlib.Path) -> Any:
    from transformers import AutoTokenizer

    if not (folder / "tokenizer.json").is_file():
        raise Refusal(f"{folder / 'tokenizer.json'} is missing")
    try:
        return AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # the tokenizer's parser raises Exception itself
        raise Refusal(f"the tokenizer in {folder} is damaged: {str(error).splitlines()[0]}") from None


# The model


@intent.kernel
def panel_product(
    x: I.In[I.f32, ("M", "K")], panels: I.In["T", ("P", "K", PANEL)], y: I.Out[I.f32, ("M", "P", PANEL)]
) -> None:
    for panel in I.parallel(panels.shape[0]):
        y[:, panel] = x @ panels[panel]


@intent.kernel
def looked_up(table: I.In["T", ("V", "D")], tokens: I.In[I.i32, ("M",)], rows: I.Out[I.f32, ("M", "D")]) -> None:
    """Inside a loop, XLA would convert the whole table to f32 first."""
    rows[...] = I.cast(table[tokens], I.f32)


def linear(x: jax.Array, outputs: int, weights: Any, bias: Any = None) -> jax.Array:
    if isinstance(weights, ops.QuantizedWeights):
        y = ops.quantized_linear(x, weights)
    else:
        y = panel_product(x, weights).reshape(len(x), -1)[:, :outputs]
    return y if bias is None else y + bias


def normed(x: jax.Array, gain: jax.Array, sizes: Sizes) -> jax.Array:
    return ops.rms_norm(x, gain, sizes.epsilon)


@functools.partial(jax.jit, static_argnames="sizes")
def block(weights: Any, x: Any, cache: Cache, layer: int, start: Any, turns: Any, sizes: Sizes) -> tuple[Any, Cache]:
    heads, key_heads, (cos, sin) = sizes.heads, sizes.key_heads, turns
    all_heads = heads + 2 * key_heads
    qkv = linear(normed(x, weights["attention norm"], sizes), all_heads * sizes.head_width, *weights["qkv"])
    q, k, v = jnp.split(qkv.reshape(len(x), all_heads, -1).swapaxes(0, 1), [heads, heads + key_heads])
    q, k = (own * cos + jnp.roll(own, sizes.head_width // 2, -1) * sin for own in (q, k))

    # The whole cache goes in, with `layer=`: a slice of it would be a copy.
    place = layer, 0, 0, start, 0
    cache = tuple(jax.lax.dynamic_update_slice(old, new[None, None], place) for old, new in zip(cache, (k, v)))
    attended = nn.decode_attention(q[None], *cache, jnp.full(1, start + len(x)), layer=layer)
    x += linear(attended[0].swapaxes(0, 1).reshape(len(x), -1), sizes.width, *weights["out"])

    gate, up = jnp.split(linear(normed(x, weights["mlp norm"], sizes), 2 * sizes.hidden, *weights["up"]), 2, 1)
    return x + linear(jax.nn.silu(gate) * up, sizes.width, *weights["down"]), cache


@functools.partial(jax.jit, donate_argnames="cache")
def advance(model: Model, cache: Cache, tokens: jax.Array, start: int, last: int | None) -> tuple[Cache, jax.Array]:
    """Puts `tokens` in the cache at `start`. Gives the logits that follow the token at `last`, or else every token."""
    sizes = model.sizes
    angles = (start + jnp.arange(len(tokens)))[:, None] * np.float32(sizes.frequencies)
    turns = jnp.tile(jnp.cos(angles), 2), jnp.concatenate([-jnp.sin(angles), jnp.sin(angles)], 1)
    x = looked_up(model.embedding, tokens)
    for layer, weights in enumerate(model.blocks):
        x, cache = block(weights, x, cache, layer, start, turns, sizes)
    x = x if last is None else x[last][None]
    return cache, linear(normed(x, model.norm, sizes), sizes.vocabulary, model.head)


def new_cache(sizes: Sizes, capacity: int) -> Cache:
    shape = sizes.layers, 1, sizes.key_heads, math.ceil(capacity / PIECE) * PIECE, sizes.head_width
    return jnp.zeros(shape), jnp.zeros(shape)


def pieces(tokens: Sequence[int]) -> Iterator[tuple[np.ndarray, int, int]]:
    """Each padded piece, its start, and how many tokens it has."""
    for start in range(0, len(tokens), PIECE):
        piece = np.array(tokens[start : start + PIECE], np.int32)
        yield np.pad(piece, (0, PIECE - len(piece))), start, len(piece)


def all_logits(model: Model, tokens: Sequence[int]) -> np.ndarray:
    cache, found = new_cache(model.sizes, len(tokens)), []
    for piece, start, count in pieces(tokens):
        cache, logits = advance(model, cache, piece, start, None)
        found.append(np.asarray(logits)[:count])
    return np.concatenate(found)


def perplexity(model: Model, tokens: Sequence[int]) -> float:
    chances = jax.nn.log_softmax(all_logits(model, tokens[:-1]))
    return math.exp(-chances[np.arange(len(chances)), np.array(tokens[1:])].mean())


@functools.partial(jax.jit, donate_argnames="cache")
def burst(model: Model, cache: Cache, token: jax.Array, start: int) -> tuple[Cache, jax.Array]:
    """The greedy tokens after one that stands at `start`."""

    def step(carried: tuple[Cache, jax.Array], position: jax.Array) -> tuple[Any, jax.Array]:
        cache, logits = advance(model, carried[0], carried[1][None], position, 0)
        return (cache, logits.argmax()), logits.argmax()

    (cache, _), tokens = jax.lax.scan(step, (cache, token), start + jnp.arange(BURST))
    return cache, tokens


def prefill(model: Model, cache: Cache, prompt: Sequence[int]) -> tuple[Cache, jax.Array]:
    """Gives the logits that follow the prompt."""
    for piece, start, count in pieces(prompt):
        cache, logits = advance(model, cache, piece, start, count - 1)
    return cache, logits[0]


def generate(model: Model, prompt: Sequence[int], capacity: int) -> Iterator[int]:
    """The greedy tokens after a prompt, until the cache is full."""
    cache, logits = prefill(model, new_cache(model.sizes, capacity + BURST), prompt)
    tokens = [int(np.asarray(logits).argmax())]
    yield from tokens
    for start in range(len(prompt), capacity - 1, BURST):
        cache, found = burst(model, cache, np.int32(tokens[-1]), start)
        tokens = found.tolist()
        yield from tokens[: capacity - 1 - start]


# The command line


def checked(tokens: list[int], what: str, sizes: Sizes, capacity: int, least: int) -> list[int]:
    if capacity > sizes.context:
        raise Refusal(f"--capacity is {capacity}, but the model's context is {sizes.context} tokens")
    if len(tokens) >= capacity:
        raise Refusal(f"the {what} has {len(tokens)} tokens, and the cache holds {capacity}: raise --capacity")
    if len(tokens) < least:
        raise Refusal(f"the {what} has {len(tokens)} tokens, and needs at least {least}")
    if max(tokens) >= sizes.vocabulary:
        raise Refusal(f"the tokenizer gives the token {max(tokens)}, but the model has only {sizes.vocabulary}")
    return tokens


def answer(model: Model, tokenizer: Any, ends: Sequence[int], question: str, most: int, capacity: int) -> None:
    from transformers import TextStreamer

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        prompt = tokenizer.encode(question)
    tokens = generate(model, checked(prompt, "prompt", model.sizes, capacity, 1), capacity)
    streamer, times = TextStreamer(tokenizer, skip_special_tokens=True), []
    for token in itertools.takewhile(lambda own: own not in ends, itertools.islice(tokens, most)):
        streamer.put(np.array([token]))
        times.append(time.perf_counter())
    streamer.end()
    if len(prompt) + len(times) == capacity:
        print(f"the cache of {capacity} tokens is full: raise --capacity for more", file=sys.stderr)
    if len(bursts := times[1::BURST]) > 1:  # the first waits for the compiler
        print(f"{BURST * (len(bursts) - 1) / (bursts[-1] - bursts[0]):.1f} tokens a second", file=sys.stderr)


def compare(model: Model, folder: pathlib.Path, tokens: list[int]) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    ours, theirs = all_logits(model, tokens), theirs.numpy()
    same, error = (ours.argmax(1) == theirs.argmax(1)).sum(), np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"transformers in f32: logits within {error:.1e} of the largest, {same} of {len(tokens)} choices the same")


def run(args: argparse.Namespace) -> None:
    folder = folder_of(args.model)
    model, tokenizer = load_model(folder, args.weights), load_tokenizer(folder)
    capacity = min(2048, model.sizes.context) if args.capacity is None else args.capacity
    if not (args.perplexity or args.compare):
        return answer(model, tokenizer, end_tokens(folder), args.prompt, args.tokens, capacity)
    tokens = checked(tokenizer.encode(args.prompt), "text", model.sizes, capacity, 2)
    print(f"{len(tokens)} tokens, perplexity {perplexity(model, tokens):.3f}")
    if args.compare:
        compare(model, folder, tokens)


def keep_executables() -> None:
    """Intent keeps its kernels for the next process. JAX must be asked to keep the code between them."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("intent-llama"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=DEFAULT, help="a name on the hub, or a folder")
    parser.add_argument("--weights", choices=FORMS, default="bf16")
    parser.add_argument("--tokens", type=int, default=200, help="the most that the answer may have")
    parser.add_argument("--capacity", type=int, help="of the cache, in tokens; by default at most 2048")
    parser.add_argument("--perplexity", action="store_true", help="rate the prompt as a text, and answer nothing")
    parser.add_argument("--compare", action="store_true", help="also set its logits beside those of transformers")
    args = parser.parse_args(argv)
    if args.tokens < 0:
        parser.error("--tokens cannot be negative")
    try:
        run(args)
    except Refusal as refusal:
        raise SystemExit(f"error: {refusal}") from None


if __name__ == "__main__":
    keep_executables()
    main()
