"""The pages on plans and tools run as they stand, and print what they show."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import intent
from intent.cli import main
from lowering.backends.native import peak

ROOT = Path(__file__).parents[2]
SHORTER = {"bench": ["--seconds", "0"], "tune": ["--budget", "0"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def lines(text):
    return [re.sub(r"\w+\.py:\d+", "", line) for line in text.splitlines() if line.strip() != "..."]


@pytest.mark.parametrize("page", ["docs/plans.md", "docs/checking.md", "docs/cli.md"])
@pytest.mark.slow
def test_a_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(peak, "fma_gflops", lambda: 100.0)
    monkeypatch.setattr(peak, "bandwidth_gbs", lambda: 10.0)
    Path("examples").symlink_to(ROOT / "examples")
    Path("page.py").write_text("".join(blocks(page, "python")))
    runpy.run_path(str(tmp_path / "page.py"))
    for command in "".join(blocks(page, "console")).splitlines():
        words = shlex.split(command)[2:]
        with pytest.raises(SystemExit) as stop:
            main(words + SHORTER.get(words[0], []))
        assert stop.value.code == 0, command
    printed = lines(capsys.readouterr().out)
    assert printed and [line for line in lines("".join(blocks(page, "text"))) if line not in printed] == []


def test_the_plan_in_the_specification():
    (text,) = blocks("spec/plan.md", "plan")
    plan, x = intent.parse_plan(text), np.arange(32, dtype=np.float32).reshape(8, 4)
    assert str(plan) == text and (plan.blocks.skipped, plan.blocks.full) == (6, 10)
    assert (plan(x, 2) == 2 * x.reshape(4, 2, 4).cumsum(0).reshape(8, 4)).all()
