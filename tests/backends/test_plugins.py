"""A backend from a package outside the tree: the one of docs/backends.md, installed with pip."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import compmode
from compmode.core import backend

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "backends.md").read_text()
FILES = dict(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', PAGE, re.DOTALL))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name, text in FILES.items():
        (source / name).write_text(text)
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", site, source]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return site


@pytest.fixture
def site(installed, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(installed, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture
def user(python, site):
    def run(source, **variables):
        done = python(source, PYTHONPATH=os.pathsep.join((str(ROOT), str(site))), **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_healthy_ops_pass_and_the_faulty_one_fails(user, tmp_path):
    printed = user(FILES["model.py"] + "assert not run.unchecked\n", COMPMODE_REPORT="report")
    assert "culprit: tiny.exp" in printed
    reproducer = min((tmp_path / "report").rglob("test_*.py"))
    printed = user(f"import pytest\nassert pytest.main([{str(reproducer)!r}]) == 1")
    assert "beyond rounding" in printed


def test_it_is_loaded_only_once_needed_and_leaves_no_patch(user):
    user("""
import sys, compmode
from compmode.config import sources
sources.resolve({"precision": "bfloat16"})
assert "torch" not in sys.modules
import torch
with compmode.comparison_mode(devices="cpu") as run:
    torch.ones(3).exp()
assert run.ok and not {"tiny", "tiny_compmode"} & set(sys.modules)
assert "compmode.backends.jax" not in sys.modules

compmode.register_golden("tiny.exp")(lambda x: 2.5**x)
with compmode.comparison_mode() as run:
    import tiny
    wrapped = tiny.exp
    tiny.exp(tiny.Tensor(torch.linspace(-2, 2, 64)))
assert run.ok and run.checked == 1, "the user's golden goes first"
assert tiny.exp is wrapped.__wrapped__
""")


def test_its_format_can_be_named_first_and_pickled(user):
    user("""
import pickle, compmode
from compmode.config import sources
((_, format),) = sources.resolve({"precision": "tiny12"}).options.precision
assert format.bits == 6
open("format.pickle", "wb").write(pickle.dumps(format))
""")
    user("import pickle\nassert pickle.load(open('format.pickle', 'rb')).eps == 2**-5")


def test_the_variable_starts_the_run_ahead_of_a_library_that_imports_torch(user):
    printed = user("import compmode, tiny, torch\ntiny.exp(tiny.Tensor(torch.ones(8)))", COMPMODE="1")
    assert "culprit: tiny.exp" in printed
    assert "cannot be" not in printed


def test_the_backends_module_can_be_imported_first_inside_a_run(user):
    user("""
import torch, compmode
with compmode.comparison_mode() as run:
    import tiny_compmode, tiny
    x = tiny.Tensor(torch.ones(8))
    compmode.operation(tiny.mul, golden=torch.mul)(x, x)
    tiny.exp(x)
assert [culprit.op for culprit in run.culprits] == ["tiny.exp"] and not run.unchecked
""")


_NARROW_STEPS = """
import torch, compmode, compmode.sim, tiny

torch.manual_seed(0)
a = torch.randn(64, 64)
x, on_device = tiny.Tensor(a), a.to("sim")
x.values = a
rounded = lambda values: values.exp().bfloat16().float()
with compmode.comparison_mode() as run:
    for _ in range(3):
        compmode.operation(lambda x: rounded(x.values), golden=torch.exp, name="own")(x)
        compmode.operation(rounded, golden=torch.exp, name="other")(a)
        with compmode.sim.precision("bfloat16"):
            on_device @ on_device
print("culprits:", sorted({culprit.op for culprit in run.culprits}))
"""


def test_a_profile_holds_for_its_tensors_and_devices_only(user, site):
    edit(site / "tiny_compmode.py", 'return "tiny12"', "return None")
    assert "culprits: ['aten.mm.default', 'other', 'own']" in user(_NARROW_STEPS)
    edit(
        site / "tiny_compmode.py", "install=", 'devices=["sim"], profile={"precision": "bfloat16"}, install='
    )
    assert "culprits: ['other']" in user(_NARROW_STEPS)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("import tiny\n", "raise ImportError('no driver')\n", "loaded (ImportError: no driver)"),
        (
            '"tiny12", bits',
            '"bfloat16", bits',
            "loaded (ConfigError: another number format is named 'bfloat16')",
        ),
        ("compmode.instrument(tiny)", "1 / 0", "installed (ZeroDivisionError: division by zero)"),
    ],
)
def test_a_broken_backend_is_one_line_and_never_a_pass(user, site, old, new, reason):
    edit(site / "tiny_compmode.py", old, new)
    printed = user("""
import torch, compmode, tiny
with compmode.comparison_mode("raise", devices="cpu") as run:
    tiny.exp(tiny.Tensor(torch.ones(8)))
assert run.checked and not run.ok and not run.mismatches
""")
    assert printed.count("the backend of tiny") == 1
    assert f"unchecked: tiny (1 call): the backend of tiny cannot be {reason}" in printed


def test_a_broken_backends_tensors_are_not_read_through_dlpack(user, site):
    edit(site / "tiny_compmode.py", "BACKEND = ", "BACKEND = None and ")
    user("""
import torch, compmode, tiny
tiny.Tensor.__dlpack__ = lambda self, **options: self.values.__dlpack__(**options)
tiny.Tensor.__dlpack_device__ = lambda self: self.values.__dlpack_device__()
x = tiny.Tensor(torch.randn(64))
with compmode.comparison_mode("raise") as run:
    compmode.operation(tiny.mul, golden=torch.mul)(x, x)
assert not run.checked and "is not a compmode.Backend" in run.unchecked[0].reason
""")


def test_the_shipped_backends_are_the_folders_and_the_entry_points():
    section = (
        (ROOT / "pyproject.toml").read_text().partition('"compmode.backends"]\n')[2].partition("\n\n")[0]
    )
    assert dict(re.findall(r'(\w+) = "(.*)"', section)) == backend.SHIPPED
    folders = {path.parent.name for path in (ROOT / "compmode" / "backends").glob("*/__init__.py")}
    assert folders - {"arrays"} == backend.SHIPPED.keys()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: compmode.Backend(profile={"precison": "tf32"}), "did you mean 'precision'"),
        (lambda: compmode.Backend(devices="npu"), "a list of device types"),
        (lambda: compmode.Backend(adapters={int: compmode.TensorAdapter()}), "must define to_host"),
        (lambda: compmode.NumberFormat("Tiny", bits=4, min_exponent=0, largest=1), "lower-case"),
        (lambda: compmode.NumberFormat("tiny", bits=0, min_exponent=0, largest=1), "1 to 53 bits"),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises(compmode.ConfigError, match=message):
        make()
