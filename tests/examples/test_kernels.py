"""Each example's kernel, on each back end, against a dense formula: values, gradients and finite differences."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.examples.programs import load
from tests.nn import dense
from tests.nn.dense import BACKENDS, SMALL_BLOCKS, assert_finite_differences, assert_same_function, normal

LABELS = np.int32(np.arange(19) * 7 % 45)


def density(points, samples, bandwidth):
    return jax.scipy.stats.norm.pdf(points[:, None], samples[None], bandwidth).prod(axis=2).mean(axis=1)


def linear_attention(q, k, v, state):
    return q @ state + jnp.tril(q @ k.mT) @ v, state + k.mT @ v


CASES = {
    "attention.attention": (
        lambda q, k, v, scale: dense.attention(q, k, v, np.tri(37, 41, dtype=bool), scale=scale)[0],
        [*normal((1, 2, 37, 6), (1, 2, 41, 6), (1, 2, 41, 5)), np.float32(0.4)],
        {"CAUSAL": True},
    ),
    "cross_entropy.cross_entropy": (
        lambda x, weight: -jax.nn.log_softmax(x @ weight.T)[np.arange(19), LABELS],
        normal((19, 6), (45, 6)),
        {"labels": LABELS},
    ),
    "kernel_density.density": (density, [*normal((19, 2), (45, 2)), np.float32(0.6)], {}),
    "drawdown.drawdown": (lambda x: jnp.triu(x[:, :, None] - x[:, None, :]).max(axis=(1, 2)), normal((3, 45)), {}),
    "linear_attention.linear_attention": (linear_attention, normal((2, 37, 4), (2, 37, 4), (2, 37, 3), (2, 4, 3)), {}),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_kernel(name, backend):
    (formula, arrays, fixed), (module, function) = CASES[name], name.split(".")
    kernel = getattr(load(module), function).options(backend=backend, **SMALL_BLOCKS)
    found = assert_same_function(functools.partial(kernel, **fixed), formula, *arrays)
    if backend == "native":
        assert_finite_differences(found, formula, *arrays)


def printed(capsys, name, *arguments):
    load(name).main(list(arguments))
    return capsys.readouterr().out


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern + r"\s*(-?[\d.]+(?:e[-+]\d+)?)", text)]


def test_attention_runs(capsys):
    text = printed(capsys, "attention", "--tokens", "70", "--heads", "2", "--width", "8")
    assert "blocks:" in text and numbers("first head:", text)[0] < 1e-5 and numbers("Intent:", text)


def test_cross_entropy_runs(capsys):
    text = printed(capsys, "cross_entropy", "--tokens", "16", "--width", "8", "--vocabulary", "300")
    for own, plain in (numbers("loss", text), numbers("norm", text)):
        assert own == pytest.approx(plain, abs=1e-4)


def test_kernel_density_improves(capsys):
    losses = numbers(r"\d:", printed(capsys, "kernel_density", "--points", "300"))
    assert losses[-1] < losses[0] - 0.1


def test_drawdown_runs(capsys):
    own, plain, reverse = re.findall(r"\[.*\]", printed(capsys, "drawdown", "--steps", "300"))
    assert own == plain != reverse


def test_linear_attention_runs(capsys):
    errors = numbers(":", printed(capsys, "linear_attention", "--tokens", "40"))
    assert len(errors) == 2 and max(errors) < 1e-5


@pytest.mark.slow
def test_sinkhorn_finds_the_shift(capsys):
    text = printed(capsys, "sinkhorn", "--points", "400", "--steps", "30", "--blur", "0.1")
    assert numbers("misplaced mass", text)[-1] < 1e-3
    move = re.search(r"mean move \[(.*?)\]", text)[1].split()
    np.testing.assert_allclose(np.float32(move), [0.6, 0, -0.8], atol=0.06)
