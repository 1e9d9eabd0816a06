"""The GPT-2 examples, on a small model with random weights."""

import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from tests.examples.programs import load

TEXT = "\n\n".join(f"document {n} says " + "that it repeats " * (n % 4 + 1) for n in range(12))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 80, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.4, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(path)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizers.ByteLevelBPETokenizer({byte: n for n, byte in enumerate(alphabet)}, []).save(
        str(path / "tokenizer.json")
    )
    return str(path)


def test_agrees_with_transformers_and_compiles_once(folder, capsys):
    gpt2 = load("gpt2")
    gpt2.main(["A prompt that is longer than one piece of the cache", "--model", folder, "--compare"])
    text = capsys.readouterr().out
    assert "51 of 51 next tokens the same" in text and "in the same way" in text

    programs, prompt = gpt2.advance._cache_size(), [5, 9, 2]
    assert gpt2.generate(gpt2.load_model(folder), prompt, 40) == gpt2.with_transformers(folder, prompt, 40)[2]
    assert gpt2.advance._cache_size() == programs


def test_text_that_does_not_fit(folder, capsys):
    with pytest.raises(SystemExit):
        load("gpt2").main(["x" * 70, "--model", folder])
    assert "the text has 70 tokens" in capsys.readouterr().err


def test_fine_tuning_follows_plain_jax(folder, tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT)
    load("finetune").main(
        [str(tmp_path / "text"), "--model", folder, "--length", "64", "--rows", "2", "--rate", "1e-2"]
    )
    theirs, fused, ours = np.float64(re.findall(r"^ +\d+" + r" +([\d.]+)" * 3, capsys.readouterr().out, re.MULTILINE)).T
    np.testing.assert_allclose([fused, ours], [theirs, theirs], rtol=1e-3)
    assert len(ours) == 10 and ours[-1] < 0.8 * ours[0]


def test_packing():
    (batch,) = load("finetune").pack([[1, 2, 3], [4, 5, 6, 7], [8, 9]], rows=2, length=4)
    assert batch.labels.tolist() == [[2, 3, -100, 5], [6, 7, -100, 9]]
    assert batch.positions.tolist() == [[0, 1, 2, 0], [0, 1, 2, 0]]
    assert batch.documents.tolist() == [[0, 0, 0, 1], [1, 1, 1, 2]]
