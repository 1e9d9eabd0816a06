"""The manual: its examples run, its links lead somewhere, and its reference is that of the code."""

import importlib
import os
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ("tutorial", "fuse", "api", "nn", "operators", "migrating", "sharding")
REFERENCE = runpy.run_path(str(ROOT / ".ci" / "reference.py"))


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{x}.md" for x in PAGES)])
def test_page_runs(page, tmp_path):
    """The Python blocks of a page run in order, as one file."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    script = tmp_path / "page.py"
    script.write_text(text := "\n".join(blocks))
    if "jax_num_cpu_devices" not in text:
        runpy.run_path(str(script), run_name="__main__")
        return
    # JAX fixes its devices as it starts.
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT), "PJRT_NPROC": "8"}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def assert_documented(module):
    public = dict(REFERENCE["public"](module, importlib.import_module(module)))
    assert public and not [name for name, own in public.items() if not own.__doc__]
    is_current = REFERENCE["section"](module) in REFERENCE["PAGE"].read_text()
    assert is_current, "docs/reference.md is out of date: run `python .ci/reference.py`"


@pytest.mark.parametrize("module", [name for name in REFERENCE["MODULES"] if name != "intent.torch"])
def test_every_public_name_has_a_docstring_and_is_in_the_reference(module):
    assert_documented(module)


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("spec/*.md")):
        prose = re.sub(r"^```.*?^```|`[^`]*`", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
