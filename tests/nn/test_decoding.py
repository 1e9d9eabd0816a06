import jax
import jax.numpy as jnp
import numpy as np
import pytest

from intent import IntentError, nn
from intent.nn.decoding import _decode_attention
from intent.nn.rules import pack
from lowering.backends import dispatch
from tests.nn import dense
from tests.nn.dense import BACKENDS, REFERENCE, assert_close, assert_same_function, normal

B, H, HK, CAPACITY, D, PAGE = 3, 4, 2, 24, 8, 4
LENGTHS = np.int32([24, 0, 9])
LIVE = (np.arange(CAPACITY) < LENGTHS[:, None])[:, None, :, None]
ORDER = np.random.default_rng(0).permutation(B * CAPACITY // PAGE)
TABLE = np.where(LIVE[:, 0, ::PAGE, 0], np.argsort(ORDER).reshape(B, -1), -7).astype(np.int32)
k, v = normal((B, HK, CAPACITY, D), (B, HK, CAPACITY, 5))


def cache(x):
    return jnp.where(LIVE, x, jnp.nan)


def pages(x):
    return cache(x).reshape(B, HK, -1, PAGE, x.shape[-1]).swapaxes(1, 2).reshape(-1, HK, PAGE, x.shape[-1])[ORDER]


def contiguous(q, k, v, **keywords):
    return nn.decode_attention(q, cache(k), cache(v), LENGTHS, return_lse=True, **keywords)


def paged(q, k, v, **keywords):
    return nn.paged_attention(q, pages(k), pages(v), TABLE, LENGTHS, return_lse=True, **keywords)


def distances(count):
    return np.arange(count)[:, None] + LENGTHS[:, None, None, None] - count - np.arange(CAPACITY)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layer", [contiguous, paged])
@pytest.mark.slow
def test_one_token(layer, backend):
    (q,) = normal((B, H, 1, D))
    found = layer(q, k, v, options={"backend": backend, "chunk": 8})
    assert_close(found, dense.attention(q, k, v, distances(1) >= 0))


@pytest.mark.parametrize("options", [REFERENCE, None], ids=["reference", "compiled"])
@pytest.mark.parametrize("layer", [contiguous, paged])
@pytest.mark.slow
def test_several_tokens_stand_at_their_true_positions(layer, options):
    gaps = distances(3)
    keywords = {"mask_fn": nn.masks.window(5), "score_fn": nn.scores.alibi(0.25), "options": options}
    assert_same_function(
        lambda q, k, v: layer(q, k, v, **keywords),
        lambda q, k, v: dense.attention(q, k, v, (gaps >= 0) & (gaps <= 5), lambda s: s - 0.25 * gaps),
        *(*normal((B, H, 3, D)), k, v),
    )


def ragged_case(is_paged, sequences, count, options):
    """A layer, its formula, and their arguments. One sequence fills the cache, one is empty and one shorter than Q."""
    capacity, page = 192, 16
    lengths = np.int32([capacity, 0, count - 1, 65, 130, 127, 100][:sequences])
    live = (np.arange(capacity) < lengths[:, None])[:, None, :, None]
    order = np.random.default_rng(1).permutation(7 * capacity // page)
    table = np.where(live[:, 0, ::page, 0], np.argsort(order).reshape(7, -1)[:sequences], -7).astype(np.int32)
    windows = np.int32([300, 9, 1, 70, 100, 0, 20][:sequences])
    gaps = np.arange(count)[:, None] + lengths[:, None, None, None] - count - np.arange(capacity)
    keywords = {"mask_fn": lambda b, h, i, j, own: i - j <= own[b], "operands": (windows,), "options": options}

    def layer(q, *caches):
        caches = [jnp.where(live, x, jnp.nan) for x in caches]
        if not is_paged:
            return nn.decode_attention(q, *caches, lengths, **keywords)
        whole = (jnp.pad(x, [(0, 7 - sequences), *[(0, 0)] * 3], constant_values=jnp.nan) for x in caches)
        pools = (x.reshape(7, HK, -1, page, D).swapaxes(1, 2).reshape(-1, HK, page, D)[order] for x in whole)
        return nn.paged_attention(q, *pools, table, lengths, **keywords)

    def formula(q, k, v):
        return dense.attention(q, k, v, (gaps >= 0) & (gaps <= windows[:, None, None, None]))[0]

    return layer, formula, *normal((sequences, H, count, D), *[(sequences, HK, capacity, D)] * 2)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.slow
def test_batches_and_counts_of_tokens_in_one_bucket_share_their_plans(is_paged, monkeypatch):
    for sequences, count in (7, 61), (5, 33):
        assert_same_function(*ragged_case(is_paged, sequences, count, {"tile": 16, "chunk": 32}))
        monkeypatch.setattr(dispatch, "make_plan", None)


@pytest.mark.parametrize("backend", ["native", "xla", "gpu", "tpu"])
@pytest.mark.parametrize("is_paged, count", [(False, 3), (True, 1)])
@pytest.mark.slow
def test_dynamic_lengths_on_each_back_end(is_paged, count, backend):
    options = {"backend": backend, "interpret": backend in ("gpu", "tpu"), "precision": "highest"}
    layer, formula, *arrays = ragged_case(is_paged, 5, count, options | {"dynamic": ("B", "Q")})
    assert_close(jax.jit(layer)(*arrays), jax.jit(formula)(*arrays))


def test_narrow_cache():
    (q,), narrow = normal((B, H, 1, D)), [x.astype(jnp.bfloat16) for x in (k, v)]
    expected = dense.attention(q, *(x.astype(np.float32) for x in narrow), distances(1) >= 0)
    assert_close(contiguous(q, *narrow), expected)


def test_lengths_and_pages_out_of_range_give_nan():
    (q,), options = normal((B, H, 1, D)), {"backend": "native", "chunk": 8}
    output = nn.decode_attention(q, k, v, np.int32([2**31 - 1, -5, 9]), options=options)
    assert np.isnan(output[0]).all() and not output[1].any() and np.isfinite(output[2]).all()
    table = TABLE.copy()
    table[0, 1] = 1 << 30
    output = nn.paged_attention(q, pages(k), pages(v), table, LENGTHS, options=options)
    assert np.isnan(output[0]).all() and np.isfinite(output[1:]).all()


def test_unused_capacity_is_skipped():
    arguments = *normal((B, H, 1, D)), k, v, LENGTHS, np.float32(1), pack(k, None, None)[1]
    blocks = _decode_attention((), {"chunk": 4}).lower(*arguments).blocks
    assert blocks.skipped / (blocks.skipped + blocks.full + blocks.mixed) == 9 / 18


@pytest.mark.parametrize("lengths", [LENGTHS[:2], LENGTHS.astype(np.float32), 3])
def test_bad_lengths(lengths):
    with pytest.raises(IntentError, match="'lengths'"):
        jax.block_until_ready(nn.decode_attention(*normal((B, H, 1, D)), k, v, lengths))


@pytest.mark.parametrize("backend", [*BACKENDS, "gpu", "tpu"])
@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.slow
def test_a_runtime_index_picks_a_layer(is_paged, backend):
    (q,), gaps = normal((B, H, 2, D)), distances(2)
    options = {"backend": backend, "interpret": backend in ("gpu", "tpu"), "precision": "highest"}

    def layered(q, k, v):
        stored = map(pages if is_paged else cache, (k, v))
        stacks = [jnp.full((3, *own.shape), jnp.nan).at[1].set(own) for own in stored]
        attend, tables = (nn.paged_attention, [TABLE]) if is_paged else (nn.decode_attention, [])
        return attend(q, *stacks, *tables, LENGTHS, layer=jnp.int32(1), options=options)

    assert_same_function(layered, lambda q, k, v: dense.attention(q, k, v, gaps >= 0)[0], q, k, v)


def test_a_layer_is_read_in_place_and_a_wrong_one_is_caught():
    (q,), stack = normal((1, H, 1, D)), jnp.ones((3, 1, HK, 1 << 14, D))
    attend = jax.jit(lambda stack, layer: nn.decode_attention(q, stack, stack, LENGTHS[:1], layer=layer))
    assert attend.lower(stack, 1).compile().memory_analysis().temp_size_in_bytes < stack[0].nbytes / 4
    assert np.isnan(attend(stack, 3)).all() and np.isnan(attend(stack, -1)).all()
    with pytest.raises(IntentError, match="'layer' is 3, but the caches have 3 layers"):
        nn.decode_attention(q, stack, stack, LENGTHS[:1], layer=3)
    with pytest.raises(IntentError, match="'k_cache' needs a leading axis of layers"):
        nn.decode_attention(q, stack[0], stack[0], LENGTHS[:1], layer=0)
