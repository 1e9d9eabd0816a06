"""`causal_lm_loss`, against the loss that the model itself gives."""

import pathlib
import re

import pytest
import torch
from torch.nn import functional

from intent import IntentError
from intent.torch import causal_lm_loss, transformers_packing
from tests.with_pytorch.small_models import WORDS, assert_close, assert_same_gradients, batch, models

pytestmark = pytest.mark.slow
IDS, MASK = batch((0, 40), (0, 1), (0, 23), width=44)
LABELS = IDS.masked_fill(MASK == 0, -100)


def tokens_seen(model):
    """The shapes that the model is given from now on."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


def assert_same_loss(own, other, ids=IDS, mask=MASK, labels=LABELS, **inputs):
    expected = other(input_ids=ids, attention_mask=mask, labels=labels, **inputs).loss
    assert_same_gradients(own, causal_lm_loss(own, ids, mask, labels, **inputs), other, expected)


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_padding_costs_no_work(kind):
    own, eager = models(kind)
    shapes = tokens_seen(own)
    assert_same_loss(own, eager, labels=LABELS.masked_fill(torch.arange(44) % 5 == 2, -100))
    assert shapes[-1].numel() == MASK.sum() + 1
    assert_close(causal_lm_loss(own, IDS, MASK), eager(IDS, MASK, labels=LABELS).loss)


def test_several_packed_rows_and_positions_that_scale_with_the_width(monkeypatch):
    monkeypatch.setattr(transformers_packing, "_ROW_TOKENS", 40)
    monkeypatch.setattr(transformers_packing, "PIECES", 1)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    own, eager = models("mistral", rope_parameters=rope, max_position_embeddings=16)
    shapes = tokens_seen(own)
    assert_same_loss(own, eager, num_items_in_batch=7)
    assert shapes[-1] == (2, 41)


def test_batch_stays_padded_where_packing_would_change_the_loss():
    own, eager = models("mistral")
    assert_same_loss(own, own, labels=IDS)  # the padding is counted
    own, eager = models("mistral")
    for model in (own, eager):
        model.model.norm.register_forward_hook(lambda _, args, x: x + 0.1 * functional.pad(x, (0, 0, 1, -1)))
    assert_same_loss(own, eager)


def test_batch_stays_padded_where_attention_goes_by_a_tokens_place_in_the_row():
    settings = {"no_rope_layers": [0, 0], "floor_scale": 10, "attn_scale": 1.0, "moe_layers": []}
    assert_same_loss(*models("llama4_text", intermediate_size_mlp=48, **settings))


def test_batch_stays_padded_where_the_weights_that_mix_tokens_are_still_zero():
    own, eager = models("mistral")
    causal_lm_loss(own, IDS, MASK)
    for model in (own, eager):
        model.model.norm.mixing = torch.nn.Parameter(torch.zeros(32))
        model.model.norm.register_forward_hook(lambda norm, _, x: x + norm.mixing * functional.pad(x, (0, 0, 1, -1)))
    assert_same_loss(own, eager)


def shifted_in_place(weight, x):
    room = torch.zeros(x.shape[0], x.shape[1] + 1, x.shape[2])
    room[:, 1:].add_(x)
    return x + weight * room[:, :-1]


@pytest.mark.parametrize("layer", ["q_proj", "k_proj", "o_proj"])
@pytest.mark.parametrize("mix", [shifted_in_place, lambda weight, x: x + weight * x.mean().item()])
def test_batch_stays_padded_wherever_a_weight_of_zero_mixes_tokens(layer, mix):
    own, _ = models("mistral")
    getattr(own.model.layers[-1].self_attn, layer).register_forward_hook(lambda _, args, x: mix(torch.zeros(()), x))
    shapes = tokens_seen(own)
    with torch.no_grad():
        causal_lm_loss(own, IDS, MASK)
    assert shapes[-1] == IDS.shape


@pytest.mark.parametrize("copied", [lambda x: x.double(), lambda x: x.mT.contiguous().mT])
def test_tokens_are_followed_through_a_copy_that_might_have_been_a_view(copied):
    own, _ = models("mistral")
    own.model.norm.register_forward_hook(lambda _, args, x: x + 0 * copied(x).roll(1, 1).float())
    shapes = tokens_seen(own)
    with torch.inference_mode():
        causal_lm_loss(own, IDS, MASK)
    assert shapes[-1] == IDS.shape


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_hooks_see_no_nan_while_packing_is_tried(mode):
    own, _ = models("mistral")
    shapes, seen = tokens_seen(own), []
    for module in own.model.embed_tokens, own.model.layers[0].mlp, own.lm_head:
        module.register_forward_hook(lambda _, args, x: seen.append(x) if type(x) is torch.Tensor else None)
    with mode():
        causal_lm_loss(own, IDS, MASK)
    assert shapes[-1].numel() == MASK.sum() + 1 and len(seen) > 6 and all(x.isfinite().all() for x in seen)


def test_batch_stays_padded_where_training_alone_goes_by_its_shape():
    own, eager = models("mistral")
    for model in (own, eager):
        model.model.embed_tokens.register_forward_hook(lambda layer, _, x: x + layer.training / x.shape[1])
    assert_same_loss(own, eager)
    assert_same_loss(own.train(), eager.train())


def test_statistics_that_a_model_keeps_stay_finite():
    own, _ = models("mistral")
    own.model.norm.register_buffer("total", torch.zeros(()))
    own.model.norm.register_forward_hook(lambda norm, _, x: (norm.total.add_(x.detach().sum()), x)[1])
    shapes = tokens_seen(own)
    causal_lm_loss(own, IDS, MASK)
    assert shapes[-1] == IDS.shape and own.model.norm.total.isfinite()


def test_dropout_is_packed_and_drops_the_same_when_checkpointed():
    plain, checkpointed = (models("phi", attention_dropout=0.3, resid_pdrop=0.3)[0].train() for _ in range(2))
    checkpointed.gradient_checkpointing_enable()
    shapes = tokens_seen(checkpointed)

    def loss(model):
        torch.manual_seed(1)
        return causal_lm_loss(model, IDS, MASK)

    assert torch.equal(loss(plain), loss(plain))  # though the first call tries the model out
    assert_same_gradients(checkpointed, loss(checkpointed), plain, loss(plain))
    assert shapes[-1].numel() == MASK.sum() + 1


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("phi", {}),  # a bias
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),  # tied weights
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("mamba", {"state_size": 2}),  # it shifts the logits itself
    ],
)
def test_models_own_head_and_loss(kind, settings):
    _, eager = models(kind, **settings)
    assert_same_loss(eager, eager)


class Adapted(torch.nn.Module):
    def __init__(self, base, change):
        super().__init__()
        self.base, self.change = base, change
        self.down, self.up = torch.nn.Linear(32, 4), torch.nn.Linear(4, WORDS)
        self.gain = torch.nn.Parameter(torch.rand(WORDS))

    def forward(self, x):
        return self.change(self, self.base(x), x)


def in_place(head, logits, x):
    logits.mul_(0.5)
    logits -= head.gain
    return logits


@pytest.mark.parametrize(
    "change",
    [
        lambda head, logits, x: logits + head.up(head.down(x).relu()) * 0.5,
        lambda head, logits, x: head.gain * (logits / 2 + 1) * head.gain[0],
        in_place,
    ],
    ids=["low rank", "gains", "in place"],
)
def test_adapted_head(change):
    _, model = models("mistral")
    model.lm_head = Adapted(model.lm_head, change)
    assert_same_loss(model, model)


def test_loss_function_of_the_users_own():
    model, _ = models("mistral")
    causal_lm_loss(model, IDS, MASK)

    def by_sequence(logits, labels, **_):
        settings = {"reduction": "none", "label_smoothing": 0.1}
        losses = functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **settings)
        return losses.view(3, -1).sum(1).square().mean()

    model.loss_function = by_sequence
    assert_same_loss(model, model)


def test_no_logits_are_kept_and_no_label_need_count():
    _, model = models("mistral")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        causal_lm_loss(model, IDS, MASK)
    assert saved and not any(shape[-1:] == (WORDS,) for shape in saved)
    loss = causal_lm_loss(model, IDS, MASK, torch.full_like(IDS, -100))
    assert loss.isnan() and not torch.autograd.grad(loss, model.lm_head.weight)[0].any()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda head, logits, x: logits.clamp(max=1), "applies aten.clamp"),
        (lambda head, logits, x: logits.tanh() + head.gain, "after a tanh"),
        (lambda head, logits, x: logits * x[..., :1], "combines them"),
        (lambda head, logits, x: (logits[:, :5].mul_(2), logits)[1], "in place"),
    ],
)
def test_head_that_cannot_be_followed_is_an_error(change, message):
    _, model = models("mistral")
    model.lm_head = Adapted(model.lm_head, change)
    with pytest.raises(IntentError, match=message):
        causal_lm_loss(model, IDS)
    assert type(model(IDS).logits) is torch.Tensor


def test_bad_input_is_named():
    _, model = models("mistral")
    for name, arguments in [
        ("model", (model.model, IDS)),
        ("input_ids", (model, IDS[:, :0])),
        ("input_ids", (model, IDS.tolist())),
        ("input_ids", (model, IDS.to("meta"))),
        ("attention_mask", (model, IDS, MASK[:1])),
        ("labels", (model, IDS, MASK, IDS.to("meta"))),
        ("labels", (model, IDS, MASK, IDS + WORDS)),
        ("labels", (model, IDS, MASK, IDS.float())),
    ]:
        with pytest.raises(IntentError, match=f"'{name}'"):
            causal_lm_loss(*arguments)


def test_the_manual():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), names := {})
    assert names["model"].lm_head.weight.grad.any()
