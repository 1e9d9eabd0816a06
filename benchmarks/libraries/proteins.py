"""AlphaFold 2's layers and losses, with the settings of its first model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from alphafold.model import all_atom, config, folding, modules, quat_affine, r3

from benchmarks.libraries.program import Program, integers, length, normal, padding_mask, random_weights

_MODEL = config.model_config("model_1").model


def _mask(residues: int) -> jax.Array:
    return padding_mask(residues, residues * 15 // 16)[0].astype(jnp.float32)


def _frames(tensor: jax.Array) -> quat_affine.QuatAffine:
    return quat_affine.QuatAffine.from_tensor(tensor, normalize=True)


def _in_haiku(forward: Callable[..., jax.Array], activations: Any, *data: Any) -> Program:
    """A layer in the middle of a network needs the gradients of its weights and of its activations."""
    model = hk.without_apply_rng(hk.transform(forward))
    weights = random_weights(model.init, activations, *data)
    return Program(lambda inputs, *data: model.apply(*inputs, *data), ((weights, activations), *data))


def fape() -> Program:
    """The frame-aligned point error of the side chains of 256 residues: 8 frames and 14 atoms each."""

    def loss(predicted: Any, true: Any, frames_mask: jax.Array, atoms_mask: jax.Array) -> jax.Array:
        frames = [r3.rigids_from_quataffine(_frames(x)) for x, _ in (predicted, true)]
        atoms = [r3.vecs_from_tensor(x) for _, x in (predicted, true)]
        return all_atom.frame_aligned_point_error(*frames, frames_mask, *atoms, atoms_mask, 10.0, 10.0)

    frames, atoms = length(2048), length(3584, 530)
    structures = [(normal(seed, frames, 7, scale=4), normal(seed + 1, atoms, 3, scale=4)) for seed in (0, 2)]
    return Program(loss, (*structures, _mask(frames), _mask(atoms)))


def clashes() -> Program:
    """The loss for atoms of different residues that overlap, among 192 residues of 14 atoms."""

    def loss(positions: jax.Array, exists: jax.Array, radii: jax.Array, residues: jax.Array) -> jax.Array:
        clashes = all_atom.between_residue_clash_loss(positions, exists, radii, residues)
        return clashes["per_atom_loss_sum"].sum() / exists.sum()

    n = length(192, 70)
    exists = (jnp.arange(14) < 4 + integers(1, 11, n, 1)).astype(jnp.float32)
    return Program(loss, (normal(0, n, 14, 3, scale=8), exists, 1.7 * exists, jnp.arange(n)))


def distogram() -> Program:
    """The head that predicts the distances of 384 residues in 64 bins, and its loss."""

    def forward(pairs: jax.Array, batch: Any) -> jax.Array:
        head = modules.DistogramHead(_MODEL.heads.distogram, _MODEL.global_config)
        return head.loss(head({"pair": pairs}, batch, is_training=True), batch)["loss"]

    n = length(384, 140)
    batch = {"pseudo_beta": normal(1, n, 3, scale=8), "pseudo_beta_mask": _mask(n)}
    return _in_haiku(forward, normal(0, n, n, 128), batch)


def triangle_attention() -> Program:
    """The Evoformer's attention around the starting node, for 128 residues."""

    def forward(pairs: jax.Array, mask: jax.Array) -> jax.Array:
        settings = _MODEL.embeddings_and_evoformer.evoformer.triangle_attention_starting_node
        layer = modules.TriangleAttention(settings, _MODEL.global_config)
        return jnp.square(layer(pairs, mask[:, None] * mask, is_training=True)).mean()

    return _in_haiku(forward, normal(0, 128, 128, 128), _mask(128))


def point_attention() -> Program:
    """The structure module's invariant point attention, for 256 residues."""

    def forward(activations: Any, mask: jax.Array) -> jax.Array:
        residues, pairs, frames = activations
        layer = folding.InvariantPointAttention(_MODEL.heads.structure_module, _MODEL.global_config)
        return jnp.square(layer(residues, pairs, mask[:, None], _frames(frames))).mean()

    n = length(256, 140)
    return _in_haiku(forward, (normal(0, n, 384), normal(1, n, n, 128), normal(2, n, 7)), _mask(n))


def row_attention() -> Program:
    """The Evoformer's gated attention along each of 32 aligned sequences of 192 residues, biased by their pairs."""

    def forward(activations: Any, mask: jax.Array) -> jax.Array:
        alignment, pairs = activations
        settings = _MODEL.embeddings_and_evoformer.evoformer.msa_row_attention_with_pair_bias
        layer = modules.MSARowAttentionWithPairBias(settings, _MODEL.global_config)
        return jnp.square(layer(alignment, mask, pairs, is_training=True)).mean()

    return _in_haiku(forward, (normal(0, 32, 192, 256), normal(1, 192, 192, 128)), _mask(32)[:, None] * _mask(192))


def outer_product_mean() -> Program:
    """The Evoformer's update of the pairs of 128 residues from 128 aligned sequences."""

    def forward(alignment: jax.Array, mask: jax.Array) -> jax.Array:
        settings = _MODEL.embeddings_and_evoformer.evoformer.outer_product_mean
        layer = modules.OuterProductMean(settings, _MODEL.global_config, num_output_channel=128)
        return jnp.square(layer(alignment, mask, is_training=True) * (mask[0, :, None] * mask[0])[..., None]).mean()

    return _in_haiku(forward, normal(0, 128, 128, 256), _mask(128)[:, None] * _mask(128))


def aligned_error() -> Program:
    """The head that predicts, in 64 bins, the error of each of 384 residues in the frame of each, and its loss."""

    def forward(pairs: jax.Array, frames: jax.Array, batch: Any) -> jax.Array:
        head = modules.PredictedAlignedErrorHead(_MODEL.heads.predicted_aligned_error, _MODEL.global_config)
        errors = head({"pair": pairs}, batch, is_training=True)
        outputs = {"predicted_aligned_error": errors, "structure_module": {"final_affines": frames}}
        return head.loss(outputs, batch)["loss"]

    frames, true = (_frames(normal(seed, 384, 7, scale=6)).to_tensor() for seed in (1, 2))
    batch = {"backbone_affine_tensor": true, "backbone_affine_mask": _mask(384), "resolution": jnp.float32(2.0)}
    return _in_haiku(forward, normal(0, 384, 384, 128), frames, batch)


def triangle_multiplication() -> Program:
    """The Evoformer's gated update of each pair of 128 residues by the edges that go out to every third."""

    def forward(pairs: jax.Array, mask: jax.Array) -> jax.Array:
        settings = _MODEL.embeddings_and_evoformer.evoformer.triangle_multiplication_outgoing
        layer = modules.TriangleMultiplication(settings, _MODEL.global_config)
        return jnp.square(layer(pairs, mask[:, None] * mask, is_training=True)).mean()

    return _in_haiku(forward, normal(0, 128, 128, 128), _mask(128))


PROGRAMS = fape, clashes, distogram, triangle_attention, point_attention
FRESH = row_attention, outer_product_mean, aligned_error, triangle_multiplication
