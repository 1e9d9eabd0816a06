"""Fine-tune GPT-2 on packed documents, in plain JAX, with `intent.fuse` around that, and on `intent.nn`.

Needs the `peers` extra. Blank lines separate documents; the default text is Python's own language reference.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.progress import track

import intent
from intent import nn

IGNORED = -100


class Batch(NamedTuple):
    tokens: Any
    labels: Any
    positions: Any
    documents: Any


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    seconds: float
    """The median time of a step."""
    peak_bytes: int
    """What XLA sets aside for a step: weights, optimiser state and temporaries."""
    compiling_seconds: float


def pack(documents: Sequence[Sequence[int]], rows: int, length: int) -> list[Batch]:
    """Lay the documents end to end. No token attends to another document, or predicts one."""
    tokens = np.concatenate(documents)
    labels = np.concatenate([[*document[1:], IGNORED] for document in documents])
    ids = np.repeat(np.arange(len(documents)), [len(document) for document in documents])
    places = np.arange(len(tokens))
    positions = np.minimum(places - np.searchsorted(ids, ids), places % length)
    usable = len(tokens) - len(tokens) % (rows * length)
    columns = [x[:usable].astype(np.int32).reshape(-1, rows, length) for x in (tokens, labels, positions, ids)]
    return [Batch(*parts) for parts in zip(*columns)]


def intent_losses(model: gpt2.Model, batch: Batch) -> jax.Array:
    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return nn.dot_product_attention(q, k, v, is_causal=True, segment_ids=batch.documents)

    states = gpt2.hidden_states(model, batch.tokens, batch.positions, attend)
    return nn.linear_cross_entropy(states, model.weights["wte.weight"], batch.labels, IGNORED)


def plain_losses(model: gpt2.Model, batch: Batch) -> jax.Array:
    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        same = batch.documents[:, None, :, None] == batch.documents[:, None, None, :]
        return jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=True)

    logits = gpt2.hidden_states(model, batch.tokens, batch.positions, attend) @ model.weights["wte.weight"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch.labels, 0))
    return jnp.where(batch.labels == IGNORED, 0, losses)


def train(losses: Callable[..., jax.Array], model: gpt2.Model, batches: Sequence[Batch], rate: float) -> Iterator[Run]:
    """The run so far, after each step."""
    optimizer = optax.adamw(rate)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: gpt2.Model, state: Any, batch: Batch) -> tuple[gpt2.Model, Any, jax.Array]:
        counted = jnp.maximum((batch.labels != IGNORED).sum(), 1)
        loss, gradient = jax.value_and_grad(lambda model: losses(model, batch).sum() / counted)(model)
        updates, state = optimizer.update(gradient, state, model)
        return optax.apply_updates(model, updates), state, loss

    model, state = jax.tree.map(jnp.copy, model), optimizer.init(model)
    start = time.perf_counter()
    compiled = step.lower(model, state, batches[0]).compile()
    compiling_seconds = time.perf_counter() - start
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    curve, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        model, state, loss = jax.block_until_ready(compiled(model, state, batch))
        seconds.append(time.perf_counter() - start)
        curve.append(float(loss))
        yield Run(curve, statistics.median(seconds), held + memory.temp_size_in_bytes, compiling_seconds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=argparse.FileType(encoding="utf-8"))
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows", type=int, default=1, help="sequences in a batch")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--rate", type=float, default=5e-5)
    args = parser.parse_args(argv)
    model, tokenizer = gpt2.load_model(args.model), gpt2.load_tokenizer(args.model)
    if min(args.steps, args.rows, args.length) < 1 or args.length > model.context:
        parser.error(f"--steps, --rows and --length must be positive, and --length at most {model.context}")
    text = args.file.read() if args.file else "\n\n".join(topics.values())
    documents = [ids for part in text.split("\n\n") if (ids := tokenizer.encode(part).ids)]
    if sum(map(len, documents)) < args.rows * args.length:
        parser.error(f"the text is shorter than one batch of {args.rows * args.length} tokens")
    packed = pack(documents, args.rows, args.length)
    batches = [packed[step % len(packed)] for step in range(args.steps)]

    contestants = {"plain JAX": plain_losses, "fused": intent.fuse(plain_losses), "intent.nn": intent_losses}
    # They take turns, so that a slow spell of the machine touches all.
    turns = zip(*(train(losses, model, batches, args.rate) for losses in contestants.values()))
    *_, runs = track(turns, "training", len(batches))
    print("step", *(f"{name:>9}" for name in contestants))
    for step, losses in enumerate(zip(*(run.losses for run in runs))):
        bar = "#" * round(40 * losses[0] / max(*runs[0].losses, 1e-9))
        print(f"{step:4}", *(f"{loss:9.4f}" for loss in losses), f" {bar}")
    for name, run in zip(contestants, runs):
        compiling = f"{run.compiling_seconds:.1f} s to compile"
        print(f"{name}: {run.seconds:.2f} s a step, {run.peak_bytes / 1e6:,.0f} MB at the peak, {compiling}")


if __name__ == "__main__":
    main()
