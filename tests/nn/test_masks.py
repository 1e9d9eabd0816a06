"""Every family of masks gives the dense values, and its empty blocks are skipped."""

import jax
import numpy as np
import pytest

import intent.language as I
from intent import nn
from intent.nn import masks
from tests.nn import dense
from tests.nn.dense import assert_close, normal

B, H, N, BLOCK = 2, 2, 256, 16
b, h, i, j = np.ogrid[:B, :H, :N, :N]
random = np.random.default_rng(0)
OFFSETS, LENGTHS = np.int32([-40, 70]), np.int32([100, 31])
DOCUMENTS = np.int32([np.arange(N) // 50, np.arange(N) // 23])
SHUFFLED = np.int32([3, 0, 4, 1, 7, 2, 6, 5])[np.arange(N) // 32]
PLACES = np.int32(np.arange(N) % 60)
STARTS = np.int32(np.arange(N) - PLACES)
GLOBAL = np.isin(np.arange(N), [3, 200])
ANCESTORS = np.arange(N)[:, None] // 20 == np.arange(N - 48) // 20
CHOSEN = random.integers(0, N // 32, (H, N // 32, 2)).repeat(32, axis=1).astype(np.int32)
STRIPED = np.int32(np.arange(N) * 4)
DENSE = random.random((B, 1, N // 32, N // 32)).repeat(32, 2).repeat(32, 3) * random.random((N, N)) > 0.5


def near(query, key):
    return abs(np.clip(query, 2, 13) - key) <= 2


def untiled(n):
    """The row and column of token n, where tokens run through a 16 x 16 image in tiles of 4 x 4."""
    return n // 64 * 4 + n % 16 // 4, n // 16 % 4 * 4 + n % 4


def unmortoned(n):
    return [sum((n >> (2 * bit + odd) & 1) << bit for bit in range(4)) for odd in (1, 0)]


def permuted_neighborhood(place):
    def mask(b, h, i, j):
        (a, c), (d, e) = place(i), place(j)
        return (I.abs(I.clamp(a, 2, 13) - d) <= 2) & (I.abs(I.clamp(c, 2, 13) - e) <= 2)

    return mask, near(place(i)[0], place(j)[0]) & near(place(i)[1], place(j)[1])


def diffusion(b, h, i, j):
    noisy_i, noisy_j, block_i, block_j = i < N // 2, j < N // 2, i % (N // 2) // 8, j % (N // 2) // 8
    own = (block_i == block_j) & (noisy_i == noisy_j)
    return own | ((block_i > block_j) & noisy_i & ~noisy_j) | ((block_i >= block_j) & ~noisy_i & ~noisy_j)


FAMILIES = {
    "causal": (masks.causal(), j <= i),
    "decode offsets": (masks.causal(OFFSETS), j <= i + OFFSETS[b]),
    "padding": (masks.padding(LENGTHS, LENGTHS + 60), (j < LENGTHS[b]) & (i < LENGTHS[b] + 60)),
    "window": (masks.window(40), (i - j >= 0) & (i - j <= 40)),
    "window by head": (masks.window(LENGTHS, LENGTHS), abs(i - j) <= LENGTHS[h]),
    "dilated": (masks.window(60, 60) & masks.dilated(3), (abs(i - j) <= 60) & ((i - j) % 3 == 0)),
    "prefix": (masks.prefix(LENGTHS) | masks.causal(), (j < LENGTHS[b]) | (j <= i)),
    "sinks and window": (masks.causal() & (masks.prefix(4) | masks.window(30)), (j <= i) & ((j < 4) | (i - j <= 30))),
    "global and window": (
        lambda b, h, i, j, g: (I.abs(i - j) <= 20) | g[i] | g[j],
        (abs(i - j) <= 20) | GLOBAL[i] | GLOBAL[j],
        GLOBAL,
    ),
    "block causal": (masks.block_causal(24), j // 24 <= i // 24),
    "chunked": (masks.chunked(56) & masks.causal(), (j // 56 == i // 56) & (j <= i)),
    "documents": (masks.documents(DOCUMENTS) & masks.causal(), (DOCUMENTS[b, i] == DOCUMENTS[b, j]) & (j <= i)),
    "unsorted documents": (masks.documents(SHUFFLED), SHUFFLED[i] == SHUFFLED[j]),
    "documents by position": (
        lambda b, h, i, j, p: (i - p[i] <= j) & (j <= i),
        (i - PLACES[i] <= j) & (j <= i),
        PLACES,
    ),
    "shared prefix": (
        masks.spans(STARTS, np.arange(N) + 1) | masks.spans(STARTS // 4, STARTS // 4 + 10),
        ((STARTS[i] <= j) & (j <= i)) | ((STARTS[i] // 4 <= j) & (j < STARTS[i] // 4 + 10)),
    ),
    "neighborhood": (masks.neighborhood(16, 16, 2), near(i // 16, j // 16) & near(i % 16, j % 16)),
    "tiled neighborhood": permuted_neighborhood(untiled),
    "Morton neighborhood": permuted_neighborhood(unmortoned),
    "block diffusion": (diffusion, diffusion(b, h, i, j)),
    "tree": (
        lambda b, h, i, j, tree: (j < 48) | I.gather(tree, (i, j - 48), valid=j >= 48, fill=False),
        (j < 48) | ANCESTORS[i, j - 48],
        ANCESTORS,
    ),
    "top-k blocks": (
        lambda b, h, i, j, chosen: I.reduce.any(chosen[h, i] == j // 32),
        (CHOSEN[h, i] == j[..., None] // 32).any(axis=-1),
        CHOSEN,
    ),
    "striped ring": (lambda b, h, i, j, p: p[j] + 2 <= p[i] + 1, STRIPED[j] + 2 <= STRIPED[i] + 1, STRIPED),
    "dense": (masks.dense(DENSE), DENSE),
    "negated": (~(masks.window(90, 10) | masks.prefix(20)), ~(((i - j <= 90) & (j - i <= 10)) | (j < 20))),
}
formula = jax.jit(dense.attention)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_family(family):
    mask_fn, visible, *operands = FAMILIES[family]
    visible = np.broadcast_to(visible, (B, H, N, N))
    q, k, v = normal(*[(B, H, N, 4)] * 3)
    keywords = {"mask_fn": mask_fn, "operands": operands, "options": {"tile": BLOCK, "chunk": BLOCK}}
    assert_close(nn.attention(q, k, v, return_lse=True, **keywords), formula(q, k, v, visible))

    blocks = nn.attention_plan(q, k, v, **keywords).blocks
    pairs = visible.reshape(B, H, N // BLOCK, BLOCK, N // BLOCK, BLOCK)
    total = blocks.skipped + blocks.full + blocks.mixed
    empty, full = (~pairs.any(axis=(3, 5))).mean(), pairs.all(axis=(3, 5)).mean()
    assert 0 < 0.95 * empty <= blocks.skipped / total <= empty
    assert blocks.full / total <= full
