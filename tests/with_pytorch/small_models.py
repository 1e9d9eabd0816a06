"""Small random models of `transformers`. Their heads have one shape, so that they share kernels."""

import copy

import torch
import transformers

import intent.torch

intent.torch.register_transformers()

WORDS = 97
_SIZES = {
    "vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": None,
}  # fmt: skip
SETTINGS = {
    "mistral": {"sliding_window": 9},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0,
               "query_pre_attn_scalar": 5},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
}  # fmt: skip


def models(kind, auto=transformers.AutoModelForCausalLM, **settings):
    """With Intent's attention and with eager attention, and the same weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | SETTINGS.get(kind, {}) | settings)
    own, eager = (auto.from_config(copy.deepcopy(config), attn_implementation=way) for way in ("intent", "eager"))
    with torch.no_grad():
        for name, parameter in eager.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.2)
    own.load_state_dict(eager.state_dict())
    return own.eval(), eager.eval()


def batch(*spans, width=None):
    """Tokens and their mask, with one sequence for each range of real tokens."""
    columns = torch.arange(width or max(end for _, end in spans))
    mask = torch.stack([(start <= columns) & (columns < end) for start, end in spans]).long()
    return torch.randint(2, WORDS, mask.shape, generator=torch.Generator().manual_seed(0)) * mask, mask


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item() + 1e-6)


def assert_same_gradients(own, loss, other, expected):
    assert_close(loss, expected)
    found, wanted = (
        torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)
        for total, model in ((loss, own), (expected, other))
    )
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair)
