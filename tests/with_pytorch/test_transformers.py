"""`attn_implementation="intent"`, against eager attention."""

import pytest
import torch
import transformers
from transformers import masking_utils as rules

from intent import IntentError
from intent.torch import transformers_masks
from intent.torch.transformers_attention import attention_forward
from intent.torch.transformers_masks import compact_mask
from tests.with_pytorch.small_models import SETTINGS, assert_close, assert_same_gradients, batch, models

slow = pytest.mark.slow
IDS, MASK = batch((0, 70), (11, 52))
DOCUMENTS = torch.tensor([[0] * 5 + [1] + [2] * 14, [0] * 17 + [1] * 3])
POSITIONS = torch.cat([torch.arange(n) for n in (30, 1, 39)])[None]


def assert_same_model(own, eager, real=..., **inputs):
    found, expected = (model(**inputs)[0][real] for model in (own, eager))
    assert_close(found, expected)
    assert_same_gradients(own, found.sin().mean(), eager, expected.sin().mean())


@slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_logits_and_gradients_with_padding_on_both_sides(kind):
    assert_same_model(*models(kind), MASK.bool(), input_ids=IDS, attention_mask=MASK)


@slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_greedy_tokens_with_each_cache(kind):
    own, eager = models(kind)
    ids, mask = batch((0, 7), (3, 7))
    settings = {"max_new_tokens": 12, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = eager.generate(ids, attention_mask=mask, **settings)
    for cache in ("dynamic", "static"):
        found = own.generate(ids, attention_mask=mask, cache_implementation=cache, **settings)
        assert torch.equal(found.sequences, expected.sequences)
        assert_close(torch.stack(found.logits), torch.stack(expected.logits))


@slow
def test_packed_documents_are_each_alone():
    own, eager = models("mistral")
    expected = torch.cat([eager(ids).logits for ids in IDS[:1].split([30, 1, 39], 1)], 1)
    assert_close(own(IDS[:1], position_ids=POSITIONS, use_cache=False).logits, expected)
    bounds = torch.tensor([0, 30, 31, 70])
    for use_cache in (False, True):  # with a cache, the mask knows nothing of the documents
        found = own(IDS[:1], position_ids=POSITIONS, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, use_cache=use_cache)
        assert_close(found.logits, expected)


@slow
def test_encoder_and_its_dropout():
    own, eager = models("bert", transformers.AutoModel, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.5)
    assert_same_model(own, eager, input_ids=IDS, attention_mask=MASK)

    def dropped(seed):
        torch.manual_seed(seed)
        return own.train()(IDS, MASK)[0]

    assert torch.equal(dropped(0), dropped(0)) and not torch.allclose(dropped(0), dropped(1), atol=0.01)


@slow
def test_position_bias_and_cross_attention():
    own, eager = models("t5", transformers.AutoModelForSeq2SeqLM, d_ff=48, num_decoder_layers=1)
    with torch.no_grad():
        inputs = {"input_ids": IDS[:, :30], "attention_mask": MASK[:, :30], "decoder_input_ids": IDS[:, 20:40]}
        assert_close(own(**inputs).logits, eager(**inputs).logits)


@slow
def test_masks_of_four_axes():
    own, eager = models("mistral")
    visible = (torch.rand(2, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    added = torch.where(visible, 0, -torch.inf)
    expected = eager(IDS[:, :20], added).logits
    for mask in (visible, added):
        assert_close(own(IDS[:, :20], mask).logits, expected)


@slow
def test_checkpointing():
    own, eager = models("mistral")
    own.gradient_checkpointing_enable()
    assert_same_model(own.train(), eager, MASK.bool(), input_ids=IDS, attention_mask=MASK, use_cache=False)


@slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("record", [
    lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False),
    lambda module, inputs: torch.export.export(module, inputs).module(),
], ids=["traced", "exported"])  # fmt: skip
def test_recorded_graph_reads_its_padding(record):
    own, eager = models("bert", transformers.AutoModel, return_dict=False)
    with torch.no_grad():
        graph = record(own, (IDS, torch.ones_like(MASK)))
        assert_close(graph(IDS, MASK)[0], eager(IDS, MASK)[0])


def test_model_on_meta():
    own, _ = models("mistral")
    assert own.to("meta")(IDS.to("meta"), MASK.to("meta")).logits.shape[:2] == IDS.shape


def test_model_with_its_own_attention_gets_the_mask_that_it_expects():
    own, eager = models("bloom")
    assert_same_model(own, eager, input_ids=IDS, attention_mask=MASK)


def packed(rule):
    return rules.and_masks(rule, rules.packed_sequence_mask_function(DOCUMENTS))


@pytest.mark.parametrize(
    "rule, is_compact",
    [
        (rules.causal_mask_function, True),
        (rules.bidirectional_mask_function, True),
        (rules.sliding_window_causal_mask_function(4), True),
        (rules.sliding_window_causal_mask_function(1), True),
        (rules.sliding_window_bidirectional_mask_function(3), True),
        (rules.chunked_causal_mask_function(6, torch.tensor([0, 2])), True),
        (packed(rules.causal_mask_function), True),
        (packed(rules.bidirectional_mask_function), True),
        (packed(rules.sliding_window_causal_mask_function(4)), True),
        (lambda b, h, i, j: (j <= i) & (i - j < 3) | (j == 4), False),
        (lambda b, h, i, j: (j <= i) | (j < 15), False),
        (lambda b, h, i, j: (j <= i) & (i % 3 > 0), False),
    ],
)
@pytest.mark.parametrize("Q, K, q_offset, kv_offset", [(20, 20, 0, 0), (5, 17, 12, 3), (1, 20, torch.tensor(13), 0)])
def test_mask_says_what_the_rule_says(rule, is_compact, Q, K, q_offset, kv_offset, monkeypatch):
    monkeypatch.setattr(transformers_masks, "_PAIRS_AT_ONCE", 130)
    for padding in (None, torch.arange(36).view(2, 18) % 7 > 0):
        arguments = {"mask_function": rule, "attention_mask": padding}
        mask = compact_mask(2, Q, K, q_offset, kv_offset, **arguments)
        assert "mask" not in mask.arguments or not is_compact
        assert torch.equal(mask + 0, rules.eager_mask(2, Q, K, q_offset, kv_offset, **arguments))


def test_mask_that_a_model_writes_into_is_honoured():
    mask = compact_mask(2, 20, 20, mask_function=rules.causal_mask_function)
    mask[:, :, :, :5][:, :, 1:] = 0
    q, k, v = torch.randn(2, 4, 20, 8), *torch.randn(2, 2, 2, 20, 8)
    visible = torch.ones(20, 20, dtype=torch.bool).tril()
    visible[1:, :5] = True
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    assert_close(attention_forward(torch.nn.Identity(), q, k, v, mask)[0], expected.transpose(1, 2))


@pytest.mark.parametrize(
    "name, inputs",
    [
        ("output_attentions", {"output_attentions": True}),
        ("head_mask", {"head_mask": torch.ones(4)}),
        ("attention_mask", {"attention_mask": torch.ones(2, 1, 70, 70, dtype=torch.long)}),
        ("cu_seq_lens_q", {"cu_seq_lens_q": torch.tensor([0, 9]), "cu_seq_lens_k": torch.tensor([0, 9])}),
        ("cu_seq_lens_q", dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 90, 30, 140]))),
        ("cu_seq_lens_q", dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], (0, 140))),
    ],
)
def test_what_cannot_be_honoured_is_an_error(name, inputs):
    with pytest.raises(IntentError, match=f"'{name}'"):
        models("mistral")[0](IDS, **inputs)
