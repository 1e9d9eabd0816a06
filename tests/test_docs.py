"""The Python blocks of a page run in order, as one file."""

import os
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ("tutorial", "fuse", "api", "nn", "operators", "migrating", "sharding")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{x}.md" for x in PAGES)])
def test_page_runs(page, tmp_path):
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
