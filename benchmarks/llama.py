"""`examples/llama.py` on its default model, beside `transformers`. It downloads 270 MB."""

from __future__ import annotations

import functools
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.harness import INTENT, Figure, Race, Rows, Settings, warm_times
from examples import llama
from lowering.backends.native import peak

_PROMPT, _CAPACITY = 64, 2048
_TORCH_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


@functools.cache
def _tokens() -> list[int]:
    """The chapter on the execution model, from the documentation that comes with Python."""
    return llama.load_tokenizer(llama.folder_of(llama.DEFAULT)).encode(topics["execmodel"])


@functools.cache
def _model(form: str) -> llama.Model:
    return llama.load_model(llama.folder_of(llama.DEFAULT), form)


def _their_model(form: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(llama.folder_of(llama.DEFAULT), dtype=_TORCH_DTYPES[form]).eval()


def _our_bursts(form: str) -> Any:
    model = _model(form)
    cache, _ = llama.prefill(model, llama.new_cache(model.sizes, _CAPACITY), _tokens()[:_PROMPT])

    def run() -> list[int]:
        nonlocal cache
        cache, tokens = llama.burst(model, cache, np.int32(_tokens()[_PROMPT]), _PROMPT)
        return tokens.tolist()

    return run


@torch.inference_mode()
def _their_bursts(form: str) -> Any:
    model = _their_model(form)
    cache = model(torch.tensor([_tokens()[:_PROMPT]])).past_key_values

    @torch.inference_mode()
    def run() -> None:
        token = torch.tensor([[_tokens()[_PROMPT]]])
        for _ in range(llama.BURST):
            token = model(token, past_key_values=cache).logits.argmax(2)
        cache.crop(-llama.BURST)

    return run


def _decoding(settings: Settings, form: str) -> Figure:
    """The share of the memory's bandwidth at which the weights are read."""
    same = form if form in _TORCH_DTYPES else "f32"
    runs = {INTENT: _our_bursts(form), f"transformers in {same}": _their_bursts(same)}
    rates = {name: llama.BURST / seconds for name, seconds in warm_times(runs, settings).items()}
    model, bandwidth = _model(form), peak.bandwidth_gbs()
    read = sum(x.nbytes for x in jax.tree.leaves((model.blocks, model.head)))
    details = {f"{name}, tokens/s": rate for name, rate in rates.items()} | {"MB": read / 1e6, "GB/s": bandwidth}
    share = 100 * read * rates[INTENT] / 1e9 / bandwidth
    return Figure(share, "% of bandwidth", least=None if form == "int4" else 60, details=details)


def _four_bits_over_eight(settings: Settings) -> Figure:
    seconds = warm_times({form: _our_bursts(form) for form in ("int8", "int4")}, settings)
    details = {f"{form}, tokens/s": llama.BURST / own for form, own in seconds.items()}
    return Figure(seconds["int8"] / seconds["int4"], "x", least=1, details=details)


def _prefill(form: str, length: int) -> Race:
    model, theirs, prompt = _model(form), _their_model(form), _tokens()[:length]
    contestants = {
        INTENT: lambda: llama.prefill(model, llama.new_cache(model.sizes, length), prompt)[1],
        "transformers": torch.inference_mode()(lambda: theirs(torch.tensor([prompt]), logits_to_keep=1).logits[0, 0]),
    }
    return Race(contestants, tolerance=1e-3 if form == "f32" else 0.1)


def _perplexity(form: str, length: int) -> Figure:
    return Figure(llama.perplexity(_model(form), _tokens()[:length]), "")


def rows(settings: Settings) -> Rows:
    prompt, text = settings.size(512), settings.size(1024)
    for form in llama.FORMS:
        yield f"decoding in {form}", partial(_decoding, settings, form)
        if form in _TORCH_DTYPES:
            yield f"prefill of {prompt} in {form}", partial(_prefill, form, prompt)
        yield f"perplexity of {text} tokens in {form}", partial(_perplexity, form, text)
    yield "decoding in int4, over int8", partial(_four_bits_over_eight, settings)
