"""What the cost model counts, what `plan.seconds` says, and the `slow:` notes. No test measures time."""

import dataclasses

import jax
import numpy as np
import pytest
from passes.machines import processor

import intent
import intent.language as I
from examples.attention import attention
from intent import nn
from lowering import ops
from lowering.options import Options
from lowering.passes.pipeline import lower
from lowering.schedule import cost
from lowering.schedule.cost import vector_code
from lowering.transforms.monoids.derive import derived

F = I.f32
CPU = processor("avx512")
TARGETS = [{"target": "avx512"}, {"target": "h100", "interpret": True}, {"target": "v5e", "interpret": True}]
TARGETS += [{"target": name, "backend": "xla"} for name in ("cpu", "h100", "v5e")]


def shape(*lengths, dtype=np.float32):
    return jax.ShapeDtypeStruct(lengths, dtype)


def slow_notes(kernel, *shapes, target="avx512", **options):
    plan = kernel.options(target=target, **options).lower(*shapes)
    return [note for note in plan.notes if note.startswith("slow:")]


def counted_flops(program):
    stages = cost.estimates(program, CPU.machine)
    return sum(2 * own.runs(at) * own.size(x) for own in stages for at, x in own.stage.of_kind(ops.Contract))


@intent.kernel
def product(a: I.In[F, ("M", "K")], b: I.In[F, ("K", "N")], y: I.Out[F, ("M", "N")]):
    y[...] = a @ b


@intent.kernel
def banded(x: I.In[F, ("N", 32)], ids: I.In[I.i32, ("N",)], y: I.Out[F, ("N", 32)], MASK: I.Constexpr):
    rows = I.arange(x.shape[0])

    def summarize(keys, columns, labels):
        age = rows[:, None] - columns[None, :]
        masks = {"causal": lambda: age >= 0, "window": lambda: (age >= 0) & (age < 200)}
        visible = masks.get(MASK, lambda: ids[:][:, None] == labels[None, :])()
        return I.select(visible, x @ keys.T, 0.0) @ keys

    y[...] = I.region_fold((x, rows, ids), 0, summarize, lambda a, b: a + b, 0.0)


@pytest.mark.parametrize("mask", ["causal", "window", "documents"])
@pytest.mark.parametrize(("tile", "chunk"), [(32, 64), (256, 128)])
def test_skipped_blocks_are_counted_before_and_after_projection(mask, tile, chunk):
    """`plan.flops` visits every block. Documents get the length that the model takes them to have."""
    arrays = shape(4096, 32), np.arange(4096, dtype=np.int32) // 250
    kernel = banded.options(target="avx512", tile=tile, chunk=chunk)
    plan = kernel.lower(*arrays, MASK=mask)
    call, _ = kernel._prepare(arrays, {"MASK": mask})
    tiled = lower(call.program, CPU, Options(tile=tile, chunk=chunk), after="tiled")
    assert plan.flops < 0.6 * 4 * 32 * 4096**2
    assert counted_flops(plan.program) == pytest.approx(plan.flops, rel=0.08)
    assert counted_flops(tiled) == pytest.approx(plan.flops, rel=0.08)


def test_a_triangle_of_loops_counts_half():
    @intent.kernel
    def lower_rows(a: I.In[F, (512, 8, 8)], y: I.Out[F, (512, 8, 8)]):
        for i in I.parallel(512):
            total = a[i]
            for j in I.domain(0, i):
                total = total @ a[j]
            y[i] = total

    plan = lower_rows.options(target="avx512").lower(shape(512, 8, 8))
    assert counted_flops(plan.program) == pytest.approx(2 * 8**3 * 512 * 511 / 2, rel=0.02)


@pytest.mark.parametrize("options", TARGETS, ids=str)
def test_seconds_follow_the_work_on_every_target_and_survive_the_text(options):
    small, large = (product.options(**options).lower(shape(n, n), shape(n, n)) for n in (4096, 8192))
    assert 4 < large.seconds / small.seconds < 12
    assert 1e10 < 2 * 8192**3 / large.seconds < 1e15
    assert intent.parse_plan(str(large)).seconds == pytest.approx(large.seconds)


def test_the_reference_has_no_seconds():
    assert product.options(backend="reference").lower(shape(8, 8), shape(8, 8)).seconds is None


def test_a_window_is_expected_to_be_quicker_than_a_triangle():
    arrays, masks = [shape(1, 2, 4096, 64)] * 3, (nn.masks.window(127), nn.masks.causal(), None)
    window, causal, dense = (nn.attention_plan(*arrays, mask_fn=mask).seconds for mask in masks)
    assert 6 * window < causal < 0.6 * dense


def test_wrong_constants_change_the_plan_of_causal_attention(monkeypatch):
    call, _ = attention._prepare([shape(1, 8, 2048, 64)] * 3, {"scale": 0.125, "CAUSAL": True})
    program = derived(call.program, Options())

    def steps(machine):
        schedule = lower(program, dataclasses.replace(CPU, machine=machine), Options(), after="tiled").schedule
        return [decision.choice for decision in schedule if decision.kind in ("tile", "chunk")]

    assert steps(CPU.machine) == [64, 64]
    assert steps(dataclasses.replace(CPU.machine, shared_bandwidth=0.01)) != [64, 64]
    monkeypatch.setattr(vector_code, "_TURN", 100_000)
    assert steps(CPU.machine) != [64, 64]


@intent.kernel
def chaotic(x: I.In[F, ("N",)], y: I.Out[F, ("N",)]):
    state = I.cast(0.5, F)
    for i in I.domain(0, x.shape[0]):
        state = I.sin(state * x[i])
        y[i] = state


@intent.kernel
def rotated(x: I.In[F, ("N", 128)], y: I.Out[F, ("N", 128)]):
    y[...] = x[:, (I.arange(128) + 64) % 128]


@intent.kernel
def strewn(x: I.In[F, ("N", 128)], y: I.Out[F, ("N", 128)]):
    y[...] = x[:, I.arange(128) * 37 % 128]


@intent.kernel
def rotated_in_slices(x: I.In[F, ("N", 128)], y: I.Out[F, ("N", 128)]):
    y[:, :64], y[:, 64:] = x[:, 64:], x[:, :64]


@intent.kernel
def diffused(u: I.InOut[F, ("H", "W")]):
    for _ in I.domain(0, 100):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


@intent.kernel
def diffused_in_part(u: I.InOut[F, ("H", "W")]):
    for _ in I.domain(0, 100):
        u[1:400] = (u[:399] + u[2:401]) / 2


@intent.kernel
def diffused_in_turns(u: I.InOut[F, ("H", "W")], v: I.InOut[F, ("H", "W")]):
    for _ in I.domain(0, 50):
        for old, new in ((u, v), (v, u)):
            new[1:-1, 1:-1] = (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]) / 4


@intent.kernel
def substituted(a: I.In[F, ("B", 16, 16)], x: I.InOut[F, ("B", 16)]):
    for b in I.parallel(x.shape[0]):
        for i in I.domain(0, 16):
            for j in I.domain(0, i):
                x[b, i] = x[b, i] - a[b, i, j] * x[b, j]


@intent.kernel
def online_softmax(x: I.In[F, ("B", "N")], y: I.Out[F, ("B",)]):
    def combine(a, b):
        top = I.maximum(a[0], b[0])
        return top, a[1] * I.exp(a[0] - top) + b[1] * I.exp(b[0] - top)

    top, total = I.reduce((x[...], I.full(x.shape, 1.0, F)), 1, (-1e30, 0.0), combine)
    y[:] = top + I.log(total)


@intent.kernel
def order(x: I.In[F, ("B", "V")], y: I.Out[I.i32, ("B", "V")]):
    y[...] = I.argsort(x, descending=True)


@intent.kernel
def ragged_sums(x: I.In[F, ("T", "D")], offsets: I.In[I.i32, (4097,)], y: I.Out[F, (4096, "D")]):
    groups = I.ragged(I.domain(0, 4096), I.domain(0, x.shape[0]), offsets)
    for g in I.parallel(groups.outer):
        for d in I.parallel(I.domain(0, x.shape[1])):
            total = 0.0
            for t in groups[g]:
                total += x[t, d]
            y[g, d] = total


@intent.kernel
def looked_up(x: I.In[F, ("M",)], places: I.In[I.i32, ("N",)], y: I.Out[F, ("N",)]):
    y[:] = x[places[:]]


RAGGED = shape(65536, 128), shape(4097, dtype=np.int32)


@pytest.mark.parametrize(
    ("kernel", "shapes", "line", "problem"),
    [
        (chaotic, [shape(1 << 22)], "I.sin", "leaves most lanes"),
        (strewn, [shape(1 << 15, 128)], "% 128", "moves the elements of 'x' one at a time"),
        (diffused_in_part, [shape(1000, 1000)], "u[1:400] =", "through a temporary"),
        (substituted, [shape(1 << 14, 16, 16), shape(1 << 14, 16)], "for j in", "leaves most lanes"),
    ],
)
def test_a_slow_plan_names_the_users_line_and_what_to_write(kernel, shapes, line, problem):
    (note,) = slow_notes(kernel, *shapes)
    assert "test_model.py" in note and line in note and problem in note and "Instead, " in note, note


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [
        (chaotic, [shape(100)]),
        (order, [shape(64, 1024)]),
        (online_softmax, [shape(1024, 4096)]),
        (rotated, [shape(1 << 15, 128)]),
        (rotated_in_slices, [shape(1 << 15, 128)]),
        (diffused, [shape(1000, 1000)]),
        (diffused_in_turns, [shape(1000, 1000)] * 2),
        (ragged_sums, RAGGED),
        (looked_up, [shape(1 << 20), shape(1 << 22, dtype=np.int32)]),
        (product, [shape(2048, 2048)] * 2),
    ],
)
def test_quick_plans_and_those_that_take_the_advice_have_no_note(kernel, shapes):
    assert not slow_notes(kernel, *shapes)


@pytest.mark.parametrize("options", TARGETS[1:], ids=str)
def test_a_long_chain_of_scalars_is_slow_on_every_target(options):
    own = {"h100": "gpu", "v5e": "tpu"}.get(options["target"])
    (note,) = slow_notes(chaotic, shape(1 << 16), **{"backend": own, **options})
    assert "test_model.py" in note


@pytest.mark.parametrize("target", ["h100", "v5e"])
def test_a_recurrence_over_rows_is_told_to_take_many_steps_at_once(target):
    @intent.kernel
    def by_rows(x: I.In[F, ("T", "C")], y: I.Out[F, ("T", "C")]):
        total = I.zeros((x.shape[1],), F)
        for t in I.domain(0, x.shape[0]):
            total = I.maximum(total + x[t, :], 0.0)
            y[t, :] = total

    @intent.kernel
    def softmax(x: I.In[F, ("T", "C")], y: I.Out[F, ("T", "C")]):
        weights = I.exp(x[...] - x[...].max(1)[:, None])
        y[...] = weights / weights.sum(1)[:, None]

    (note,) = slow_notes(by_rows, shape(4000, 700), target=target)
    assert "test_model.py" in note and "waits for memory in each of its steps" in note and "I.region_scan" in note
    assert not any("each of its steps" in note for note in slow_notes(softmax, shape(512, 200_000), target=target))


def test_repeated_work_is_measured_against_the_whole_kernel():
    @intent.kernel
    def warped(a: I.In[F, ("M", "K")], b: I.In[F, ("K", "N")], y: I.Out[F, ("M", "N")]):
        y[...] = a @ I.sin(b[...])

    shapes = shape(1024, 256), shape(256, 1024)
    assert not slow_notes(warped, *shapes)
    (note,) = slow_notes(warped, *shapes, tile=1, schedule={"axis:y[1024,1024]": "cut 0"})
    assert "a @ I.sin" in note and "repeated or padded, to 5" in note


def test_a_gpu_takes_ragged_groups_at_their_mean_length():
    plan = ragged_sums.options(target="h100", interpret=True).lower(*RAGGED)
    assert plan.backend == "gpu" and plan.seconds < 1e-3


def test_tiles_do_not_each_sort_the_whole_row():
    assert not slow_notes(order, shape(16, 32000))
    assert order.lower(shape(16, 32000)).seconds < 20 * order.lower(shape(1, 32000)).seconds


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_program_that_does_nothing_takes_no_time(backend):
    @intent.kernel
    def idle(x: I.InOut[F, (8,)]):
        pass

    assert idle.options(backend=backend).lower(shape(8)).seconds < 1e-5


def test_a_loop_whose_length_is_data_goes_no_further_than_its_array():
    @intent.kernel
    def prefixes(a: I.In[I.f32, (9000, 64)], ends: I.In[I.i32, (9,)], y: I.Out[I.f32, (9, 64)]):
        for group in I.parallel(9):
            y[group, :] = a[: ends[group], :].sum(0)

    plan = prefixes.lower(np.ones((9000, 64), np.float32), np.arange(9, dtype=np.int32))
    assert plan.seconds < 0.01 and not any(note.startswith("slow:") for note in plan.notes)


def test_searches_are_not_blamed_for_what_their_data_decide():
    @intent.kernel
    def crossing(x: I.In[F, ("B", "N")], steps: I.Out[I.i32, ("B",)]):
        for b in I.parallel(x.shape[0]):
            level, found = I.cast(0, F), -1
            for t in range(x.shape[1]):
                level += x[b, t]
                if level > 8:
                    found = t
                    break
            steps[b] = found

    @intent.kernel
    def descent(tree: I.In[F, ("K",)], x: I.In[F, ("N",)], leaves: I.Out[I.i32, ("N",)]):
        for i in I.parallel(x.shape[0]):
            place = 1
            while place < tree.shape[0]:
                place = 2 * place + I.cast(tree[place] < x[i], I.i32)
            leaves[i] = place

    assert not slow_notes(crossing, shape(1 << 16, 1000))
    assert not slow_notes(descent, shape(4096), shape(1 << 20))
