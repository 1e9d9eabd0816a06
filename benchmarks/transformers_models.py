"""`transformers` with Intent, beside its own attention and loss: `python -m benchmarks.transformers_models`.

It downloads two small models. For the times, each contestant has a process of its own, with an empty cache of kernels,
and they take turns. Only Intent's imports JAX, so that counts toward its memory.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import pathlib
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import benchmarks.mkl  # noqa: F401

# isort: split
import torch
import transformers

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS = "The lighthouse keeper climbed the stairs every evening, and then", "Explain why the sky is blue."
_SMALL = {
    "vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 8, "initializer_range": 0.1, "pad_token_id": 0,
}  # fmt: skip
_RANDOM = {"gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}, "mistral": {}}
_TOLERANCE = 1e-3
_WAYS = "intent", "sdpa"
_SEQUENCES, _SPREAD, _LONGEST = 4, 0.6, 256
"""A batch for fine-tuning. Its lengths are log-normal, as those of real texts roughly are."""


@functools.lru_cache(1)
def _model(name: str, way: str) -> Any:
    transformers.logging.disable_progress_bar()
    if way == "intent":
        from intent.torch import register_transformers

        register_transformers()
    settings = {"attn_implementation": way, "dtype": torch.float32}
    if name in _RANDOM:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **_SMALL, **_RANDOM[name])
        return transformers.AutoModelForCausalLM.from_config(config, **settings).eval()
    kind = transformers.AutoModel if name == ENCODER else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, **settings)


def _tokens(name: str, side: str) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER if name == ENCODER else DECODER, padding_side=side)
    batch = dict(tokenizer(list(_TEXTS), padding=True, return_tensors="pt"))
    return batch | {"input_ids": batch["input_ids"] % _SMALL["vocab_size"]} if name in _RANDOM else batch


def _loss(model: Any, way: str, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    if way == "intent":
        from intent.torch import causal_lm_loss

        return causal_lm_loss(model, input_ids, attention_mask)
    labels = input_ids.masked_fill(attention_mask == 0, -100)
    return model(input_ids=input_ids, attention_mask=attention_mask, labels=labels, use_cache=False).loss


def _greedy(model: Any, count: int, **batch: torch.Tensor) -> torch.Tensor:
    return model.generate(**batch, min_new_tokens=count, max_new_tokens=count, do_sample=False)


def _results(name: str, way: str) -> dict[str, torch.Tensor]:
    model, batch = _model(name, way), _tokens(name, "right")
    outputs = model(**batch)[0][batch["attention_mask"].bool()]
    loss = outputs.sin().mean() if name == ENCODER else _loss(model, way, **batch)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    results = {
        "outputs": outputs.detach(),
        "loss": loss.detach(),
        "gradients": torch.cat([x.ravel() for x in gradients]),
    }
    return results if name == ENCODER else results | {"greedy tokens": _greedy(model, 12, **_tokens(name, "left"))}


def agreement(_: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    for name in (DECODER, ENCODER, *_RANDOM):
        own, eager = _results(name, "intent"), _results(name, "eager")
        for what, expected in eager.items():
            error = float((own[what] - expected).abs().max() / expected.abs().max())
            is_met = error <= (_TOLERANCE if expected.is_floating_point() else 0)
            yield f"{name}, {what}: {error:.1e} of the largest from eager attention's", is_met
    _model.cache_clear()


def _start(cache: str, way: str) -> None:
    os.environ["INTENT_CACHE"] = cache
    _model(DECODER, way)


@contextlib.contextmanager
def _contestants() -> Iterator[Callable[..., dict[str, Any]]]:
    """Gives a function that has each call `work(way, *args)` in turn."""
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        start = functools.partial(
            concurrent.futures.ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), _start
        )
        processes = {way: stack.enter_context(start((cache, way))) for way in _WAYS}
        yield lambda work, *args: {way: own.submit(work, way, *args).result() for way, own in processes.items()}


def _generate(way: str, count: int) -> tuple[float, int]:
    """The time, and how often machine code was made."""
    prompt = {name: tensor[:1] for name, tensor in _tokens(DECODER, "left").items()}
    with contextlib.ExitStack() as stack:
        compiler = mock.Mock()
        if way == "intent":
            from lowering.backends.native import engine

            compiler = stack.enter_context(mock.patch.object(engine, "_object_code", wraps=engine._object_code))
        start = time.perf_counter()
        _greedy(_model(DECODER, way), count, **prompt)
        return time.perf_counter() - start, compiler.call_count


def generation(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    with _contestants() as in_turn:
        first, *later = (in_turn(_generate, options.tokens) for _ in range(3))
    own, theirs = (min(turn[way][0] for turn in later) for way in _WAYS)
    count = sum(turn["intent"][1] for turn in (first, *later))
    yield f"generating {options.tokens} tokens compiles {count} times, of at most 8", count <= 8
    cold = f"the first time, {first['intent'][0]:.2f} s against {first['sdpa'][0]:.2f} s"
    yield f"generating {options.tokens} tokens takes {own:.2f} s against SDPA's {theirs:.2f} s ({cold})", own <= theirs


def _lengths(step: int, median: int) -> torch.Tensor:
    normal = torch.randn(_SEQUENCES, generator=torch.Generator().manual_seed(step))
    return (median * (_SPREAD * normal).exp()).clamp(2, _LONGEST).long()


@functools.cache
def _optimizer(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)


def _train(way: str, step: int, median: int) -> tuple[float, float]:
    model, lengths = _model(DECODER, way), _lengths(step, median)
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    input_ids = torch.randint(model.config.vocab_size, mask.shape, generator=torch.Generator().manual_seed(step))
    optimizer, start = _optimizer(model), time.perf_counter()
    loss = _loss(model, way, input_ids, mask)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start, loss.item()


def _peak_mebibytes(_: str) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0]) >> 10


def training(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    with _contestants() as in_turn:
        steps = [in_turn(_train, step, options.median) for step in range(options.batches)]
        peaks = in_turn(_peak_mebibytes)
    lengths = torch.stack([_lengths(step, options.median) for step in range(options.batches)])
    padding = 1 - float(lengths.sum() / (lengths.amax(1).sum() * _SEQUENCES))
    error = max(abs(step["intent"][1] / step["sdpa"][1] - 1) for step in steps)
    own, theirs = (sum(step[way][0] for step in steps) for way in _WAYS)
    name = f"fine-tuning on {options.batches} batches, {padding:.0%} of them padding,"
    yield f"{name} gives losses within {error:.1e} of SDPA's", error <= _TOLERANCE
    yield f"{name} takes {own:.1f} s against {theirs:.1f} s: {theirs / own:.2f}x, of at least 1.2x", theirs >= 1.2 * own
    yield f"{name} peaks at {peaks['intent']} MiB against {peaks['sdpa']} MiB", peaks["intent"] < peaks["sdpa"]


def main() -> None:
    parts = {part.__name__: part for part in (agreement, generation, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--tokens", type=int, default=200, help="how many to generate")
    parser.add_argument("--batches", type=int, default=50, help="how many to train on")
    parser.add_argument("--median", type=int, default=72, help="the median length of a sequence in training")
    options, missed = parser.parse_args(), 0
    for name in [options.only] if options.only else parts:
        for line, is_met in parts[name](options):
            print("met   " if is_met else "MISSED", line, flush=True)
            missed += not is_met
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
