"""A library that is older than its stated minimum gets one line, and never a pass."""

import re
import sys
from pathlib import Path

import pytest

import compmode
import compmode.onnx
from compmode.core import backend, versions
from tests.optional import needs

ROOT = Path(__file__).parents[2]


def test_the_extras_and_the_manual_state_the_same_minimums():
    extras = (
        (ROOT / "pyproject.toml").read_text().partition("optional-dependencies]")[2].partition("dev = ")[0]
    )
    stated = set(re.findall(r'"(\w+)(?:\[\w+\])?>=(\d+(?:\.\d+)*)', extras))
    assert stated == set(versions.MINIMUM.items())
    assert backend.SHIPPED.keys() <= versions.MINIMUM.keys()
    manual = (ROOT / "docs" / "versions.md").read_text()
    assert stated <= set(re.findall(r"^\| (\w+) \| ([\d.]+) \|", manual, re.MULTILINE))


@pytest.mark.parametrize(
    ("version", "is_old"),
    [
        ("0.75.0", True),
        ("0.9", True),
        ("0.79.9rc1", True),
        ("0.80", False),
        ("0.80.0rc2", False),
        ("0.100.0+g1a2b", False),
        ("0.0.0", False),
        ("unknown", False),
    ],
)
def test_the_version_is_read_from_the_installed_metadata(tmp_path, monkeypatch, version, is_old):
    (tmp_path / "ttnn-1.dist-info").mkdir()
    (tmp_path / "ttnn-1.dist-info" / "METADATA").write_text(f"Name: ttnn\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "ttnn", raising=False)
    line = f"ttnn {version} is too old: compmode needs 0.80 or later"
    assert versions.too_old("ttnn") == (line if is_old else "")


@pytest.mark.parametrize(
    ("library", "before", "inside"),
    [
        ("triton", "import triton", "pass"),
        ("triton", "", "import triton"),
        ("jax", "import jax.numpy as jnp; compmode.instrument(jnp)", "assert jnp.ones(2).sum() == 2"),
    ],
)
def test_a_library_below_the_minimum_is_listed_as_unchecked(python, library, before, inside):
    needs(library)
    result = python(
        "import compmode, torch\n"
        "from compmode.core import versions\n"
        f"versions.MINIMUM[{library!r}] = '999'\n"
        f"{before}\n"
        "with compmode.comparison_mode(devices='cpu') as run:\n"
        f"    {inside}\n"
        "    torch.ones(2).exp()\n"
        "print(run.ok, run.checked > 0, [record.op for record in run.unchecked])\n"
    )
    assert result.stdout == f"False True [{library!r}]\n", result.stderr
    assert result.stderr.count("is too old: compmode needs 999 or later") == 1


@pytest.mark.parametrize("library", ["onnx", "onnxruntime"])
def test_onnx_refuses_one_in_a_line(monkeypatch, library):
    onnx, _ = needs("onnx"), needs("onnxruntime")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    )
    monkeypatch.setitem(versions.MINIMUM, library, "999")
    with pytest.raises(
        compmode.ConfigError, match=rf"^{library} \S+ is too old: compmode needs 999 or later$"
    ):
        compmode.onnx.compare(model, runtime="onnxruntime")
