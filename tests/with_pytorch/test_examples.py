"""The Llama example, on small models with random weights, and the PyTorch one."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.examples.programs import load

llama = load("llama")
SIZES = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
INDEX, EMBEDDING, HEAD = "model.safetensors.index.json", "model.embed_tokens.weight", "lm_head.weight"
PROMPT = np.random.default_rng(0).integers(0, 256, 70).tolist()


def saved(path, **settings):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **heads, **settings)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2 if parameter.ndim > 1 else 1.0)
    model.save_pretrained(path, max_shard_size="100KB")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer({byte: n for n, byte in enumerate(alphabet)}, [])
    tokenizer.save(str(path / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(path / "tokenizer.json")).save_pretrained(path)
    return model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    rope = {**LLAMA_3, "original_max_position_embeddings": 64}
    return folder, saved(folder, attention_bias=True, mlp_bias=True, rope_parameters=rope)


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def test_logits_and_greedy_tokens_agree_with_transformers_until_the_cache_is_full(checkpoint):
    folder, theirs = checkpoint
    model = llama.load_model(folder, "f32")
    np.testing.assert_allclose(llama.all_logits(model, PROMPT), logits_of(theirs, PROMPT), atol=2e-4)
    tokens = list(llama.generate(model, PROMPT, capacity=81))
    assert len(tokens) == 11 and tokens == logits_of(theirs, PROMPT + tokens)[69:-1].argmax(1).tolist()


@pytest.mark.parametrize(("form", "most"), [("bf16", 0.02), ("int8", 0.04), ("int4", 0.4)])
def test_narrow_weights_with_a_tied_head(form, most, tmp_path):
    expected = logits_of(saved(tmp_path, tie_word_embeddings=True), PROMPT[:20])
    found = llama.all_logits(llama.load_model(tmp_path, form), PROMPT[:20])
    assert np.linalg.norm(found - expected) < most * np.linalg.norm(expected)


def test_the_cache_is_never_copied(checkpoint):
    model = llama.load_model(checkpoint[0], "f32")
    cache = llama.new_cache(model.sizes, 1 << 14)
    memory = llama.burst.lower(model, cache, np.int32(0), 0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache[0][0].nbytes and memory.alias_size_in_bytes == 2 * cache[0].nbytes


def test_the_command_answers(checkpoint, capsys):
    llama.main(["x" * 70, "--model", str(checkpoint[0]), "--weights", "f32", "--capacity", "81"])
    output = capsys.readouterr()
    assert output.out.strip() and "the cache of 81 tokens is full" in output.err


def shard(folder):
    return min(folder.glob("model*.safetensors"))


def changed(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def written(folder, file, without=(), named=str, **settings):
    """Another model, as one file beside the shards."""
    stored = {name: -x for path in folder.glob("model-*") for name, x in load_file(path).items() if name not in without}
    save_file({named(name): x for name, x in stored.items()}, folder / file, {"format": "pt"})
    changed(folder, **settings)


LAYOUTS = {
    "a stale shard": lambda folder: written(folder, "model-00009-of-00009.safetensors"),
    "one file beside an index": lambda folder: written(folder, "model.safetensors"),
    "a named file": lambda folder: written(folder, "own.safetensors", transformers_weights="own.safetensors"),
    "no prefix": lambda folder: written(folder, "model.safetensors", named=lambda name: name.removeprefix("model.")),
    "one prefix more": lambda folder: written(folder, "model.safetensors", named="model.{}".format),
    "tied, with both tables": lambda folder: changed(folder, tie_word_embeddings=True),
    "tied, with a head": lambda folder: written(folder, "model.safetensors", [EMBEDDING], tie_word_embeddings=True),
    "tied, with no head": lambda folder: written(folder, "model.safetensors", [HEAD], tie_word_embeddings=True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_those_that_transformers_finds(layout, checkpoint, tmp_path):
    LAYOUTS[layout](folder := shutil.copytree(checkpoint[0], tmp_path / "model"))
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder), PROMPT)
    np.testing.assert_allclose(llama.all_logits(llama.load_model(folder, "f32"), PROMPT), expected, atol=2e-4)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_answer_ends_where_that_of_transformers_does(file, checkpoint, tmp_path, capsys):
    folder = shutil.copytree(checkpoint[0], tmp_path / "model")
    tokenizer, text = llama.load_tokenizer(folder), "Why is the sky blue? Tell me, now. " * 2
    prompt = torch.tensor([tokenizer.encode(text)])
    free = checkpoint[1].generate(prompt, max_new_tokens=8)[0, 70:].tolist()
    (folder / "generation_config.json").unlink()
    changed(folder, eos_token_id=free[1])
    if file != "config.json":
        (folder / file).write_text(json.dumps({"eos_token_id": [2, free[2]]}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=8)[0, 70:]
    assert len(theirs) == (2 if file == "config.json" else 3)
    llama.main([text, "--model", str(folder), "--weights", "f32", "--capacity", "81"])
    assert capsys.readouterr().out == tokenizer.decode(theirs[:-1]) + "\n"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is damaged"),
        (lambda folder: (folder / "config.json").write_text("{}"), "config.json lacks 'num_attention_heads'"),
        (lambda folder: shard(folder).write_bytes(shard(folder).read_bytes()[:-9]), r"safetensors is damaged"),
        (lambda folder: shard(folder).unlink(), r"model-00001-of-\d+.safetensors is missing"),
        (lambda folder: (folder / INDEX).unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / INDEX).write_text("{}"), "index.json lacks 'weight_map'"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "generation_config.json is damaged"),
        (lambda folder: changed(folder, num_hidden_layers=3), "but is missing"),
        (lambda folder: (folder / "tokenizer.json").write_text("[]"), "the tokenizer in .* is damaged"),
        (lambda folder: changed(folder, hidden_size=64), r"should be \[64\], but has the shape \[48\]"),
        (lambda folder: changed(folder, model_type="gemma"), "this one's is gemma"),
        (lambda folder: None, "the prompt has 130 tokens, and the cache holds 128"),
    ],
)
def test_one_clear_message(damage, message, checkpoint, tmp_path):
    damage(folder := shutil.copytree(checkpoint[0], tmp_path / "model"))
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        llama.main(["x" * 130, "--model", str(folder)])


def test_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(SystemExit, match="is no folder"):
        llama.main(["--model", str(tmp_path / "absent")])


def test_training_from_pytorch_follows_pytorch(capsys):
    example = load("train_torch")
    example.main(["--length", "300", "--steps", "8"])
    ours, theirs = np.float64(re.findall(r"loss (\S+) to (\S+),", capsys.readouterr().out))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[1] < 0.8 * ours[0]
    assert all(batch[2].unique().numel() > 1 for batch in itertools.islice(example.batches(1000), 3))
