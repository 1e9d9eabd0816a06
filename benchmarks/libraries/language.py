"""Transformers and state-space models of text."""

from __future__ import annotations

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import mamba2_jax
import mamba3_jax
import numpy as np
import optax
import transformers
from equimo.core.ops.scan import selective_scan
from flax import nnx
from penzai import pz
from penzai.models.transformer.variants import llamalike_common

from benchmarks.libraries.program import Program, integers, length, normal, padding_mask, random_weights


def _weights(model: Any) -> Any:
    return random_weights(lambda key: model.init_weights(key, (1, 1)))


def _next_word_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def bert_classifier() -> Program:
    """transformers: BERT-mini on 2 padded texts of 512. Its attention is multiplied by a head mask."""
    config = transformers.BertConfig(
        hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
    )
    model = transformers.FlaxBertForSequenceClassification(config, _do_init=False)

    def loss(weights: Any, tokens: jax.Array, mask: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model(tokens, mask, params=weights).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    n = length(512)
    tokens = integers(0, config.vocab_size, 2, n)
    return Program(loss, (_weights(model), tokens, padding_mask(n, n, length(380, 220)), integers(1, 2, 2)))


def bert_masked_words() -> Program:
    """transformers: BERT-tiny in training on 4 texts of 128, with dropout and one-hot labels of 30,522 words."""
    config = transformers.BertConfig(
        length(30_522, 1500), hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    )
    model = transformers.FlaxBertForMaskedLM(config, _do_init=False)

    def loss(weights: Any, tokens: jax.Array, labels: jax.Array, is_masked: jax.Array, key: jax.Array) -> jax.Array:
        logits = model(tokens, params=weights, dropout_rng=key, train=True).logits
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, config.vocab_size))
        return (losses * is_masked).sum() / is_masked.sum()

    tokens, labels = (integers(seed, config.vocab_size, 4, 128) for seed in (0, 1))
    return Program(loss, (_weights(model), tokens, labels, integers(2, 100, 4, 128) < 15, jax.random.key(0)))


def gpt2() -> Program:
    """transformers: 2 layers of width 256 on 1,024 tokens, of 8,192 words."""
    config = transformers.GPT2Config(vocab_size=length(8192, 1100), n_embd=256, n_layer=2, n_head=4)
    model = transformers.FlaxGPT2LMHeadModel(config, _do_init=False)

    def loss(weights: Any, tokens: jax.Array) -> jax.Array:
        return _next_word_loss(model(tokens, params=weights).logits, tokens)

    return Program(loss, (_weights(model), integers(0, config.vocab_size, 1, length(1024))))


def gemma2() -> Program:
    """penzai: a local and a global layer of width 256 on 1,024 tokens, with soft caps and shared keys."""
    config = llamalike_common.LlamalikeTransformerConfig(
        num_kv_heads=2,
        query_head_multiplier=2,
        embedding_dim=256,
        projection_dim=64,
        mlp_hidden_dim=1024,
        num_decoder_blocks=2,
        vocab_size=length(8192, 1100),
        mlp_variant="geglu_approx",
        tie_embedder_and_logits=True,
        attention_type=(
            llamalike_common.AttentionTypeSlidingWindowCausal(length(256, 100)),
            llamalike_common.AttentionTypeGlobalCausal(),
        ),
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        final_logit_softcap=30.0,
        attn_logits_soft_cap=50.0,
    )
    model, weights = pz.unbind_params(
        llamalike_common.build_llamalike_transformer(config, jax.random.key(0)), freeze=True
    )

    def loss(weights: Any, tokens: jax.Array) -> jax.Array:
        logits = pz.bind_variables(model, weights)(pz.nx.wrap(tokens, "batch", "seq"))
        return _next_word_loss(logits.unwrap("batch", "seq", "vocabulary"), tokens)

    return Program(loss, (weights, integers(0, config.vocab_size, 1, length(1024))))


def grouped_attention() -> Program:
    """Flax nnx: causal attention with dropout on 1,024 tokens. It merges 2 groups into 8 heads, and splits them."""
    layer = nnx.MultiHeadAttention(8, 512, num_kv_heads=2, dropout_rate=0.1, decode=False, rngs=nnx.Rngs(0))

    def loss(layer: nnx.MultiHeadAttention, x: jax.Array, target: jax.Array) -> jax.Array:
        y = layer(x, mask=nnx.make_causal_mask(x[..., 0]), deterministic=False)
        return optax.l2_loss(y, target).mean()

    return Program(loss, (layer, *(normal(seed, 1, length(1024), 512) for seed in (0, 1))), nnx.value_and_grad)


def packed_documents() -> Program:
    """Haiku: 4 heads of causal attention within each of 8 documents, which are packed into 2,048 tokens."""

    @hk.without_apply_rng
    @hk.transform
    def model(x: jax.Array, documents: jax.Array) -> jax.Array:
        mask = jnp.tril(documents[:, None] == documents[None, :])
        h = hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)
        return x + hk.MultiHeadAttention(4, 64, w_init=hk.initializers.VarianceScaling())(h, h, h, mask[None])

    def loss(weights: Any, x: jax.Array, documents: jax.Array) -> jax.Array:
        return optax.l2_loss(model.apply(weights, x, documents)[:-1], x[1:]).mean()

    data = normal(0, length(2048), 256), jnp.sort(integers(1, 8, length(2048)))
    return Program(loss, (random_weights(model.init, *data), *data))


def distillation() -> Program:
    """optax: the divergence of a student of width 256 from a teacher of 512, on 1,024 tokens of 8,192 words."""

    def loss(student: Any, teacher: Any) -> jax.Array:
        own, taught = (x @ words / 2.0 for x, words in (student, teacher))
        return optax.losses.kl_divergence(jax.nn.log_softmax(own), jax.nn.softmax(taught)).mean()

    n, words = length(1024), length(8192, 1100)
    return Program(loss, [(normal(d, n, d), normal(d + 1, d, words, scale=d**-0.5)) for d in (256, 512)])


def mamba2() -> Program:
    """mamba2-jax: 2 layers of width 256 on 1,024 tokens, in chunks of 256. Each has an einsum of four operands."""
    config = mamba2_jax.Mamba2Config(vocab_size=1024, hidden_size=256, num_hidden_layers=2, state_size=64)

    def loss(model: mamba2_jax.Mamba2ForCausalLM, tokens: jax.Array) -> jax.Array:
        return model(tokens, labels=tokens)["loss"]

    model = mamba2_jax.Mamba2ForCausalLM(config, rngs=nnx.Rngs(0))
    return Program(loss, (model, integers(0, config.vocab_size, 1, length(1024))), nnx.value_and_grad)


def mamba_scan() -> Program:
    """equimo: Mamba's selective scan over 1,024 tokens, with 512 channels of 16 states."""

    def loss(inputs: Any) -> jax.Array:
        u, delta, log_a, b, c, d = inputs
        return jnp.square(selective_scan(u, delta, -jnp.exp(log_a), b, c, d, delta_softplus=True)).mean()

    d, n = length(512, 150), length(1024, 140)
    shapes = (d, n), (d, n), (d, 16), (16, n), (16, n), (d,)
    return Program(loss, ([normal(seed, *shape) for seed, shape in enumerate(shapes)],))


def bart_summaries() -> Program:
    """transformers: BART with 2 + 2 layers of width 256 sums up 2 padded texts of 512 tokens in 128 each."""
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 1024}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=8192, d_model=256, **halves)
    model = transformers.FlaxBartForConditionalGeneration(config, _do_init=False)

    def loss(weights: Any, texts: jax.Array, mask: jax.Array, summaries: jax.Array) -> jax.Array:
        return _next_word_loss(model(texts, mask, decoder_input_ids=summaries, params=weights).logits, summaries)

    texts, summaries = integers(0, config.vocab_size, 2, 512), integers(1, config.vocab_size, 2, 128)
    return Program(loss, (_weights(model), texts, padding_mask(512, 512, 410), summaries))


def transcription() -> Program:
    """optax: the CTC loss of a linear head over 1,024 word pieces, on 8 padded utterances of 400 frames."""

    def loss(inputs: Any, is_silent: jax.Array, labels: jax.Array, is_padding: jax.Array) -> jax.Array:
        frames, head = inputs
        return optax.ctc_loss(frames @ head, is_silent, labels, is_padding).mean()

    is_silent, is_padding = (1.0 - padding_mask(n, *np.linspace(n // 2, n, 8, dtype=int)) for n in (400, 64))
    inputs = normal(0, 8, 400, 256), normal(1, 256, 1024, scale=1 / 16)
    return Program(loss, (inputs, is_silent, 1 + integers(2, 1023, 8, 64), is_padding))


def bloom() -> Program:
    """transformers: 2 layers of width 256 on a padded text of 1,024 tokens, of 8,192 words, with ALiBi's slopes."""
    config = transformers.BloomConfig(vocab_size=8192, hidden_size=256, n_layer=2, n_head=4)
    model = transformers.FlaxBloomForCausalLM(config, _do_init=False)

    def loss(weights: Any, tokens: jax.Array, mask: jax.Array) -> jax.Array:
        return _next_word_loss(model(tokens, mask, params=weights).logits, tokens)

    mask = padding_mask(1024, 900).astype(jnp.int32)
    return Program(loss, (_weights(model), integers(0, config.vocab_size, 1, 1024), mask))


def mamba3() -> Program:
    """mamba3-jax: 2 layers of width 256 on 1,024 tokens, with states that rotate."""
    config = mamba3_jax.Mamba3Config(vocab_size=1024, hidden_size=256, num_hidden_layers=2, state_size=64)

    def loss(model: mamba3_jax.Mamba3ForCausalLM, tokens: jax.Array) -> jax.Array:
        return model(tokens, labels=tokens)["loss"]

    model = mamba3_jax.Mamba3ForCausalLM(config, rngs=nnx.Rngs(0))
    return Program(loss, (model, integers(0, config.vocab_size, 1, 1024)), nnx.value_and_grad)


def llama() -> Program:
    """transformers: 2 layers of width 256 on 1,024 tokens, of 4,096 words, with rotary positions and shared keys."""
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.FlaxLlamaForCausalLM(config, _do_init=False)

    def loss(weights: Any, tokens: jax.Array) -> jax.Array:
        return _next_word_loss(model(tokens, params=weights).logits, tokens)

    return Program(loss, (_weights(model), integers(0, config.vocab_size, 1, 1024)))


def whisper() -> Program:
    """transformers: Whisper with 2 + 2 layers of width 256 writes down 15 seconds of speech in 96 tokens."""
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 1024}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(vocab_size=8192, d_model=256, max_source_positions=750, **halves)
    model = transformers.FlaxWhisperForConditionalGeneration(config, _do_init=False)

    def loss(weights: Any, spectrogram: jax.Array, tokens: jax.Array) -> jax.Array:
        return _next_word_loss(model(spectrogram, tokens, params=weights).logits, tokens)

    weights = random_weights(lambda key: model.init_weights(key, (1, 80, 1500)))
    return Program(loss, (weights, normal(0, 1, 80, 1500), integers(1, config.vocab_size, 1, 96)))


PROGRAMS = (
    bert_classifier, bert_masked_words, gpt2, gemma2, grouped_attention, packed_documents, distillation, mamba2,
    mamba_scan,
)  # fmt: skip
FRESH = bart_summaries, transcription, bloom, mamba3, llama, whisper
