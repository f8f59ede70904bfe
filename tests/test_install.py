"""The README's install from a git URL."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.exhaustive
def test_installing_from_a_git_url(tmp_path):
    (requirement,) = re.findall(r'pip install "(fp8dist\[.*)"', (ROOT / "README.md").read_text())
    local = re.sub(r"git\+.*", f"git+file://localhost{ROOT}", requirement)
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, local], check=True, timeout=300
    )
    assert (tmp_path / "fp8dist" / "configs" / "recipes" / "rowwise.yaml").is_file()
    assert (tmp_path / "bin" / "fp8dist").is_file()
