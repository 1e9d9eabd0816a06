import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import intent.language as I
from intent import IntentError, nn
from intent.nn import masks, scores
from intent.nn.rules import pack
from tests.nn import dense
from tests.nn.dense import REFERENCE, assert_close, assert_same_function, normal

B, H, Q, K, D = 2, 4, 7, 10, 8
attention = functools.partial(nn.attention, options=REFERENCE, return_lse=True)
q, k, v = normal((B, H, Q, D), (B, 2, K, D), (B, 2, K, 5))
b, h, i, j = np.ogrid[:B, :H, :Q, :K]
DISTANCE = 0


@pytest.mark.parametrize("options", [REFERENCE, {"backend": "xla"}, None], ids=["reference", "xla", "default"])
@pytest.mark.slow
def test_operands_and_scale_receive_gradients(options):
    def own(q, k, v, table, gain, scale):
        return attention(
            *(q, k, v),
            mask_fn=lambda b, h, i, j, table, gain: j < i + b,
            score_fn=lambda score, b, h, i, j, table, gain: score * gain + table[h, i - j + K],
            operands=(table, gain),
            scale=scale,
            options=options,
        )

    def formula(q, k, v, table, gain, scale):
        return dense.attention(q, k, v, j < i + b, lambda s: s * gain + table[h, i - j + K], scale)

    assert_same_function(own, formula, q, k, v, *normal((H, Q + K)), np.float32(1.5), np.float32(0.3))


def test_functions_see_true_scalars():
    def visible(b, h, i, j, late, chosen, a, c):
        if j < 2 or late[i, j - 2]:
            return I.reduce.any(chosen[h, i] == j // 2)
        return not i > 3

    def score(s, b, h, i, j, late, chosen, a, c):
        row = I.cumsum(a[i] * 2, axis=0)
        return s + I.dot(a[i], c[j]) + row[j % 3] if i != j else 0.5

    late, a, c = normal((Q, K - 2), (Q, 3), (K, 3))
    chosen = np.random.default_rng(0).integers(0, 5, (H, Q, 2))
    expected = np.where((j < 2) | (late > 0)[i, j - 2], (chosen[h, i] == j[..., None] // 2).any(axis=-1), i <= 3)

    def formula(a, c):
        change = a @ c.T + jnp.cumsum(a * 2, axis=1)[i, j % 3]
        return dense.attention(q, k, v, expected, lambda s: jnp.where(i != j, s + change, 0.5))

    def own(a, c):
        return attention(q, k, v, mask_fn=visible, score_fn=score, operands=(late > 0, chosen, a, c))

    assert_same_function(own, formula, a, c)


def test_score_reads_nothing_for_hidden_pairs():
    (table,) = normal((Q,))
    found = attention(q, k, v, mask_fn=masks.causal(), score_fn=lambda s, b, h, i, j, t: s + t[i - j], operands=[table])
    assert_close(found, dense.attention(q, k, v, j <= i, lambda s: s + table[np.maximum(i - j, 0)]))


def test_scores_compose_in_order():
    def own(slopes, table, bias):
        change = scores.alibi(slopes) >> scores.softcap(2.0) >> scores.relative_bias(table) >> scores.bias(bias)
        return attention(q, k, v, score_fn=(lambda s, b, h, i, j: s * 3) >> change)

    def formula(slopes, table, bias):
        extra = table[h, np.clip(j - i, -2, 2) + 2] + bias
        return dense.attention(q, k, v, True, lambda s: 2 * jnp.tanh((s * 3 - slopes[h] * abs(i - j)) / 2) + extra)

    assert_same_function(own, formula, *normal((H,), (H, 5), (Q, 1)))


def test_alibi_slopes():
    assert_close(scores.alibi_slopes(8), 2.0 ** -np.arange(1, 9))
    assert_close(scores.alibi_slopes(12)[8:], 2.0 ** -np.array([0.5, 1.5, 2.5, 3.5]))


@pytest.mark.parametrize("options", [REFERENCE, {"chunk": 4}], ids=["reference", "compiled"])
@pytest.mark.slow
def test_chunks_of_minus_infinity(options):
    bias = np.where((j < 4) | (j >= 8) | (i == 2), -np.inf, 0).astype(np.float32)
    own = functools.partial(attention, score_fn=scores.bias(bias), options=options)
    assert_same_function(own, functools.partial(dense.attention, change=lambda s: s + bias), q, k, v)


def test_parts_merge_into_the_whole():
    def merged(q, k, v):
        cuts = [(0, 0), (0, 3), (3, K)]
        parts = [attention(q, k[:, :, a:z], v[:, :, a:z], mask_fn=masks.causal(-1 - a)) for a, z in cuts]
        return nn.merge_attention(*parts)

    assert_same_function(merged, functools.partial(dense.attention, visible=j < i), q, k, v)


def test_f64():
    with jax.enable_x64():
        wide = [x.astype(np.float64) for x in (q, k, v)]
        assert_close(attention(*wide, options=None), dense.attention(*wide), 1e-12)


def test_masks_pass_through_jit():
    run = jax.jit(lambda mask: attention(q, k, v, mask_fn=mask))
    for lengths in np.int32([[3, 9], [10, 1]]):
        visible = (j < lengths[b]) & ~((j > i) | (h == 1))
        mask = masks.padding(lengths) & ~(~masks.causal() | (lambda b, h, i, j: h == 1))
        assert_close(run(mask), dense.attention(q, k, v, visible))
    assert run._cache_size() == 1


def test_equal_functions_share_a_program_and_others_do_not(monkeypatch):
    def program(width, box=None):
        if box is not None:
            return pack(np.float32(0), lambda b, h, i, j: i - j < box[0], None)[1]
        return pack(np.float32(0), lambda b, h, i, j: I.abs(i - j) < width + DISTANCE, scores.softcap(2.0))[1]

    first, box = program(3), [3]
    assert first == program(3) and hash(first) == hash(program(3))
    assert first != program(4)
    assert program(0, box) == program(0, box) != program(0, [4])
    monkeypatch.setitem(globals(), "DISTANCE", 1)
    assert first != program(3)


@pytest.mark.parametrize(
    "message, keywords",
    [
        ("mask_fn must return a bool", {"mask_fn": lambda b, h, i, j: i - j}),
        ("mask_fn must return a scalar", {"mask_fn": lambda b, h, i, j: None}),
        ("mask_fn is called with 4 arguments", {"mask_fn": lambda i, j: i > j}),
        ("score_fn must return a scalar", {"score_fn": lambda s, b, h, i, j, t: s + t, "operands": (np.ones(3),)}),
        ("'mask_fn' must be a function", {"mask_fn": np.ones((Q, K), bool)}),
        ("'score_fn' must be a function", {"score_fn": masks.causal()}),
        ("'operands' must be a tuple", {"operands": np.ones(3)}),
        ("reads 10 places along axis 1", {"mask_fn": masks.documents(np.zeros((B, Q), np.int32))}),
        ("reads 4 places along axis 0", {"score_fn": scores.alibi(np.ones(3))}),
        ("'ids' must hold integers", {"mask_fn": masks.documents(np.zeros(K))}),
    ],
)
def test_bad_functions(message, keywords):
    with pytest.raises(IntentError, match=message):
        attention(q, k, v, **keywords)


@pytest.mark.parametrize(
    "message, build",
    [
        ("'size'", lambda: masks.chunked(0)),
        ("'table'", lambda: scores.relative_bias(np.ones((H, 4)))),
        ("compose with &", lambda: masks.causal() and masks.prefix(3)),
        ("part 1", lambda: nn.merge_attention((q, q[..., 0]), (q, q))),
    ],
)
def test_bad_arguments(message, build):
    with pytest.raises(IntentError, match=message):
        build()


def test_a_mask_may_loop_but_not_for_a_length_that_varies():
    def near_a_mark(b, h, i, j, marks):
        seen = i == j
        for k in I.domain(0, marks.shape[0]):
            seen = seen | (abs(j - marks[k]) < 2)
        return seen

    def counted(b, h, i, j, marks):
        total = 0
        for k in I.domain(0, j % 3):
            total = total + marks[k]
        return total > i

    q, marks, places = (
        np.random.default_rng(0).standard_normal((1, 1, 90, 8), np.float32),
        np.array([5, 40, 77]),
        np.arange(90),
    )
    visible = np.eye(90, dtype=bool) | (abs(places[:, None] - marks) < 2).any(1)
    expected = jax.nn.softmax(np.where(visible, q[0, 0] @ q[0, 0].T / 8**0.5, -np.inf)) @ q[0, 0]
    np.testing.assert_allclose(nn.attention(q, q, q, mask_fn=near_a_mark, operands=(marks,))[0, 0], expected, atol=1e-5)
    with pytest.raises(IntentError, match="mask_fn cannot hold a runtime loop"):
        nn.attention(q, q, q, mask_fn=counted, operands=(marks,))


@pytest.mark.parametrize("options", [REFERENCE, None], ids=["reference", "default"])
@pytest.mark.slow
def test_a_negative_index_counts_from_the_end(options):
    allowed, (bias,), back = np.arange(K) % 3 != 1, normal((H, K)), -np.arange(K, dtype=np.int32)

    def own(bias):
        return nn.attention(
            *(q, k, v),
            mask_fn=lambda b, h, i, j, allowed, bias, back: allowed[i - j],
            score_fn=lambda score, b, h, i, j, allowed, bias, back: score + bias[h][back[j]] * bias[h - 1, j - i],
            operands=(allowed, bias, back),
            options=options,
        )

    def formula(bias):
        logits = q @ k.repeat(2, 1).mT / D**0.5 + bias[h, back[j]] * bias[h - 1, j - i]
        return jax.nn.softmax(jnp.where(allowed[i - j], logits, -jnp.inf)) @ v.repeat(2, 1)

    assert_same_function(own, formula, bias)


def test_a_mean_of_huge_values():
    q, v = np.zeros((1, 1, 40, 8), np.float32), np.full((1, 1, 300, 8), 2e38, np.float32)
    np.testing.assert_allclose(nn.attention(q, np.ones_like(v), v), v[:, :, :40], rtol=1e-5)


@pytest.mark.slow
def test_dropout_is_that_of_dot_product_attention():
    dropout = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(3)}

    def own(q, k, v):
        return nn.attention(q, k, v, mask_fn=masks.causal(), **dropout, options=dense.SMALL_BLOCKS)

    def other(*arrays):
        arrays = (x.swapaxes(1, 2) for x in arrays)
        return nn.dot_product_attention(*arrays, is_causal=True, **dropout, options=REFERENCE).swapaxes(1, 2)

    assert_same_function(own, other, q, k, v)
    (dropped, lse), (whole, whole_lse) = attention(q, k, v, **dropout), attention(q, k, v)
    assert_close(lse, whole_lse)
    assert not np.allclose(dropped, whole, atol=0.1)
