"""Losses that order lists, and that retrieve from them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import keras_rs
import numpy as np
import rax

from benchmarks.libraries.program import Program, integers, length, normal, padding_mask


def _lists(rank_loss: Callable[..., jax.Array]) -> Program:
    """A linear ranker of 32 padded lists of 512 documents, each with 136 features and one of five grades."""

    def loss(weights: jax.Array, features: jax.Array, grades: jax.Array, mask: jax.Array) -> jax.Array:
        return rank_loss(features @ weights, grades, where=mask)

    lists, n = length(32, 5), length(512)
    grades = integers(2, 5, lists, n).astype(jnp.float32)
    mask = padding_mask(n, *np.linspace(n // 2, n, lists, dtype=int))
    return Program(loss, (normal(0, 136, scale=0.1), normal(1, lists, n, 136), grades, mask))


def lambdarank() -> Program:
    """Rax: the pairwise logistic loss of 32 lists of 512, weighted by the change in DCG."""
    return _lists(partial(rax.pairwise_logistic_loss, lambdaweight_fn=rax.dcg_lambdaweight))


def approximate_ndcg() -> Program:
    """Rax: NDCG of 32 lists of 512, with ranks that are sums of sigmoids."""
    return _lists(partial(rax.ndcg_metric, rank_fn=rax.utils.approx_ranks))


def hard_negatives() -> Program:
    """KerasRS: 4,096 queries and candidates of width 64, with the 32 hardest negatives of each, found by `top_k`."""
    mining, cross_entropy = keras_rs.layers.HardNegativeMining(32), keras.losses.CategoricalCrossentropy(True)

    def loss(towers: Any) -> jax.Array:
        queries, candidates = towers
        logits, labels = mining(queries @ candidates.T, jnp.eye(len(queries)))
        return cross_entropy(labels, logits)

    return Program(loss, ([normal(seed, length(4096, 600), 64, scale=0.3) for seed in (0, 1)],), ranks_products=True)


def two_towers() -> Program:
    """KerasRS: a softmax over a batch of 4,096 candidates of width 64, corrected for popularity and for repeats."""
    correct, remove_hits = keras_rs.layers.SamplingProbabilityCorrection(), keras_rs.layers.RemoveAccidentalHits()
    cross_entropy = keras.losses.CategoricalCrossentropy(from_logits=True)

    def loss(towers: Any, items: jax.Array, popularity: jax.Array) -> jax.Array:
        queries, candidates = towers
        labels = jnp.eye(len(queries))
        return cross_entropy(labels, remove_hits(correct(queries @ candidates.T, popularity), labels, items))

    towers, items = (normal(0, 4096, 64, scale=0.3), normal(1, 4096, 64, scale=0.3)), integers(2, 20_000, 4096)
    return Program(loss, (towers, items, jax.nn.softmax(normal(3, 20_000))[items]))


def ranking_svm() -> Program:
    """KerasRS: the pairwise hinge loss of 32 lists of 512."""
    hinge = keras_rs.losses.PairwiseHingeLoss()
    return _lists(lambda scores, grades, where: hinge({"labels": grades, "mask": where}, scores))


def unique_ratings() -> Program:
    """Rax: a softmax of each document against those of lower grades, in 32 lists of 512."""
    return _lists(rax.unique_softmax_loss)


PROGRAMS = lambdarank, approximate_ndcg, hard_negatives
FRESH = two_towers, ranking_svm, unique_ratings
