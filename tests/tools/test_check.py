import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tools.monoids import attend, by_document, first_peak, moments, recurrence, running

import intent
import intent.language as I
from intent.checking import check as checking
from intent.checking.report import Report
from intent.runtime.call import Call


def shape(*lengths, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(lengths, dtype)


def arguments(kernel, dtype=jnp.float32):
    return {
        attend: (shape(2, 9, 4, dtype=dtype), shape(2, 11, 4, dtype=dtype), shape(2, 11, 4, dtype=dtype), 0.5),
        moments: (shape(3, 13, dtype=dtype),),
        first_peak: (shape(3, 13, dtype=dtype),),
        recurrence: (shape(13, 3, dtype=dtype), shape(13, 3, dtype=dtype), shape(3)),
        running: (shape(9, dtype=dtype),),
    }[kernel]


def laws_only(kernel, *args, **kwargs):
    """The part of a check that compiles nothing."""
    call, given = kernel._prepare(args, kwargs)
    report = Report(call.program.name)
    checking._check_laws(call.program, given, report)
    return report


@pytest.mark.parametrize(
    ("kernel", "mistake", "laws", "field"),
    [
        (attend, "no rescale", {"summarize"}, "mix"),
        (attend, "relative", {"summarize"}, "total"),
        (attend, "zero maximum", {"identity"}, "top"),
        (attend, "unguarded", {"summarize"}, "total"),
        (moments, "mean of means", {"identity", "associativity", "summarize"}, "mean"),
        (moments, "no cross term", {"summarize"}, "spread"),
        (moments, "count of one", {"identity"}, "count"),
        (first_peak, "relative", {"summarize"}, "place"),
        (first_peak, "last of equals", {"summarize"}, "place"),
        (first_peak, "zero maximum", {"identity"}, "top"),
        (recurrence, "swapped", {"summarize", "emit"}, "shift"),
        (recurrence, "zero gain", {"identity"}, "gain"),
        (recurrence, "state ignored", {"emit"}, "output 0"),
        (recurrence, "no decay of the state", {"emit"}, "output 0"),
        (running, "difference", {"identity", "associativity"}, ""),
    ],
)
@pytest.mark.slow
def test_a_planted_mistake_is_named(kernel, mistake, laws, field):
    report = intent.check(kernel, *arguments(kernel), MISTAKE=mistake)
    assert not report.ok and not report
    assert {failure.law for failure in report.failures} == laws
    assert field in {failure.field for failure in report.failures}
    assert all(failure.source.file.endswith("monoids.py") and failure.counterexample for failure in report.failures)
    assert all(law in str(report) for law in laws)


def test_a_report_shows_the_line_and_a_counterexample_in_the_given_arrays():
    report = intent.check(moments, np.array([[1, 2, 6]], np.float32), MISTAKE="mean of means")
    (failure,) = (x for x in report.failures if (x.law, x.field) == ("associativity", "mean"))
    assert "(a.mean + b.mean) / 2" in str(failure)
    assert "c = (count=1, mean=6, spread=0), the summary of 2:3" in str(failure)
    assert "mean[0] is 3.75 against 2.5, on the given arrays" in str(failure)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("kernel", "constants"),
    [
        (attend, {}),
        (attend, {"STYLE": "flag", "WINDOW": 2}),
        (attend, {"STYLE": "two bases", "WINDOW": 3}),
        (moments, {}),
        (first_peak, {}),
        (recurrence, {}),
        (running, {}),
    ],
)
@pytest.mark.slow
def test_correct_monoids_raise_no_alarm(kernel, constants, dtype):
    report = laws_only(kernel, *arguments(kernel, dtype), **constants)
    assert report.ok and not report.skipped, report
    assert "identity, associativity" in str(report)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint32])
@pytest.mark.parametrize("kernel", [first_peak, running])
def test_integer_monoids_raise_no_alarm(kernel, dtype):
    assert laws_only(kernel, *arguments(kernel, dtype)).ok


def test_garbage_behind_the_mask_raises_no_alarm():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 4), np.float32)
    k[:, 5:], v[:, 5:] = np.nan, np.inf
    assert laws_only(attend, q[:, :5], k, v, 0.5).ok


@pytest.mark.parametrize(
    ("kernel", "dtype"), [(attend, jnp.bfloat16), (moments, jnp.float32), (recurrence, jnp.float16)]
)
@pytest.mark.slow
def test_a_whole_check_covers_back_ends_and_gradients(kernel, dtype):
    report = intent.check(kernel, *arguments(kernel, dtype))
    assert report.ok and not report.skipped, report
    assert "the xla back end" in str(report) and "gradients against finite differences" in str(report)


def test_a_wrong_back_end_and_a_wrong_gradient_are_found(monkeypatch):
    def faulty(program, options):
        def call(x):
            mean, variance = Call(program, options)(x)
            return [mean.at[2].add(0.01), jax.lax.stop_gradient(variance)]

        return call

    monkeypatch.setattr(checking, "Call", faulty)
    report = intent.check(moments.options(backend="xla"), shape(3, 4))
    assert [(failure.law, failure.field) for failure in report.failures] == [("back end", "mean"), ("gradient", "x")]
    assert "1 of 3 elements differ" in str(report)


@intent.kernel
def move(x: I.In[I.f32, ("M", "N")], places: I.In[I.i32, ("N",)], out: I.Out[I.f32, ("N",)]):
    I.print(x)
    I.scatter_unique(out, (places[:],), x[0, :])


def test_generated_integers_are_places_that_the_kernel_accepts(capsys):
    assert laws_only(move, shape(40, 6), shape(6, dtype=jnp.int32)).ok
    assert laws_only(by_document, shape(9, 2), shape(9, dtype=jnp.int32), 7).ok
    assert capsys.readouterr().out == ""


def test_an_error_at_run_time_is_a_failure_at_its_line():
    report = intent.check(move, shape(1, 2), np.array([0, 2], np.int32))
    assert [failure.law for failure in report.failures] == ["execution"]
    assert "out of bounds" in str(report) and "scatter_unique" in str(report)


def test_laws_that_a_short_source_cannot_show_are_listed():
    report = laws_only(moments, shape(2, 2))
    assert report.ok and "not checked: associativity of the fold at monoids.py" in str(report)


def test_bad_arguments():
    with pytest.raises(intent.IntentError, match=r"marked @intent\.kernel"):
        intent.check(lambda x: x, shape(1))
    with pytest.raises(intent.IntentError, match="'x' must be"):
        intent.check(moments, shape(3))
    with pytest.raises(intent.IntentError, match=r"outside jax\.jit"):
        jax.jit(lambda x: intent.check(moments, x).ok)(jnp.ones((2, 2)))
