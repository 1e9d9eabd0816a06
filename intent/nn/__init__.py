"""Finished layers, each a short Intent kernel. `docs/nn.md` describes them."""

from intent.nn import masks, scores, softmax
from intent.nn.decoding import decode_attention, paged_attention
from intent.nn.delta_rule import gated_delta_rule
from intent.nn.dot_product import dot_product_attention, flax_attention
from intent.nn.flexible import attention, attention_plan, merge_attention
from intent.nn.linear_attention import gated_linear_attention
from intent.nn.losses import linear_cross_entropy
from intent.nn.neighbors import nearest_neighbors
from intent.nn.pairwise import pairwise_logsumexp

__all__ = [
    "attention",
    "attention_plan",
    "decode_attention",
    "dot_product_attention",
    "flax_attention",
    "gated_delta_rule",
    "gated_linear_attention",
    "linear_cross_entropy",
    "masks",
    "merge_attention",
    "nearest_neighbors",
    "paged_attention",
    "pairwise_logsumexp",
    "scores",
    "softmax",
]
