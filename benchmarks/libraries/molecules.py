"""Energies and structure of particles, over all their pairs."""

from __future__ import annotations

from typing import Any

import e3nn_jax as e3nn
import jax
import jax.numpy as jnp
import numpy as np
from jax_md import energy, quantity, space

from benchmarks.libraries.program import Program, length, normal

_SPACING = 1.15


def _crystal(side: int) -> tuple[Any, jax.Array]:
    """The displacement in a periodic box, and a shaken cubic lattice that fills it."""
    lattice = np.indices((side,) * 3).reshape(3, -1).T * _SPACING
    return space.periodic(side * _SPACING)[0], lattice.astype(np.float32) + normal(0, side**3, 3, scale=0.05)


def lennard_jones() -> Program:
    """JAX MD: the energy and the forces of 2,197 particles."""
    displacement, positions = _crystal(length(13, 7))
    return Program(energy.lennard_jones_pair(displacement), (positions,))


def force_matching() -> Program:
    """JAX MD: a Morse potential that is fitted to the forces on 1,331 particles, so a gradient of a gradient."""
    displacement, positions = _crystal(length(11, 7))

    def loss(potential: Any, positions: jax.Array, forces: jax.Array) -> jax.Array:
        return jnp.square(quantity.force(energy.morse_pair(displacement, **potential))(positions) - forces).mean()

    potential = {"sigma": jnp.float32(1.0), "epsilon": jnp.float32(2.0), "alpha": jnp.float32(5.0)}
    return Program(loss, (potential, positions, normal(1, *positions.shape)))


def pair_correlation() -> Program:
    """JAX MD: the radial distribution of 512 particles at 64 radii, against that of a gas."""
    displacement, positions = _crystal(length(8, 6))
    distribution = quantity.pair_correlation(displacement, jnp.linspace(0.5, 4.0, 64), 0.1)
    return Program(lambda x: jnp.square(distribution(x).mean(0) / (4 * np.pi) - _SPACING**-3).mean(), (positions,))


def atomic_density() -> Program:
    """e3nn: the density around each of 512 atoms, in 8 radial functions and the harmonics up to degree 3."""

    def loss(positions: jax.Array) -> jax.Array:
        vectors = e3nn.IrrepsArray("1o", positions[:, None] - positions)
        lengths = e3nn.norm(vectors).array[..., 0]
        radial = e3nn.soft_one_hot_linspace(lengths, start=0.0, end=4.0, number=8, basis="smooth_finite", cutoff=True)
        harmonics = e3nn.spherical_harmonics([0, 1, 2, 3], vectors, normalize=True)
        return jnp.square(jnp.einsum("ijn,ijm->inm", radial, harmonics.array)).mean()

    return Program(loss, (_crystal(length(8, 6))[1],))


def silicon() -> Program:
    """JAX MD: the Stillinger-Weber energy and the forces of 216 atoms of silicon, over all their triples."""
    cell, faces = 5.431, np.array([[0, 0, 0], [0, 2, 2], [2, 0, 2], [2, 2, 0]]) / 4
    diamond = np.indices((3, 3, 3)).reshape(3, -1).T[:, None] + np.concatenate([faces, faces + 0.25])
    positions = (cell * diamond).reshape(-1, 3).astype(np.float32) + normal(0, 216, 3, scale=0.1)
    return Program(energy.stillinger_weber(space.periodic(3 * cell)[0]), (positions,))


def ewald() -> Program:
    """JAX MD: the Coulomb energy and the forces of 1,000 ions of a salt, summed over pairs and over wave vectors."""
    displacement, positions = _crystal(10)
    charges = jnp.asarray(1 - 2 * (np.indices((10,) * 3).sum(0).ravel() % 2), jnp.float32)
    direct = energy.coulomb_direct_pair(displacement, charges, alpha=0.6)
    reciprocal = energy.coulomb_recip_ewald(charges, 10 * _SPACING, alpha=0.6, g_max=4.0)
    return Program(lambda x: direct(x) + reciprocal(x), (positions,))


def gold_cluster() -> Program:
    """JAX MD: the Gupta energy and the forces of 2,048 atoms of gold. Each atom's takes the root of a sum."""
    faces = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
    lattice = 4.08 * (np.indices((8, 8, 8)).reshape(3, -1).T[:, None] + faces).reshape(-1, 3)
    return Program(energy.gupta_gold55(space.free()[0]), (lattice.astype(np.float32) + normal(0, 2048, 3, scale=0.1),))


def behler_parrinello() -> Program:
    """JAX MD: the energy and the forces of 64 atoms, by a network on sums over all their pairs and triples."""
    displacement, positions = _crystal(4)
    potential = energy.behler_parrinello(displacement, key=jax.random.key(0), sym_kwargs={"cutoff_distance": 2.25})
    return Program(potential, (positions,))


PROGRAMS = lennard_jones, force_matching, pair_correlation, atomic_density
FRESH = silicon, ewald, gold_cluster, behler_parrinello
