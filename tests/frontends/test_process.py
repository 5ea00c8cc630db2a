"""The `COMPMODE` variable, in new processes. These need compmode installed, for its start-up hook."""

import pytest

CHILDREN = """
import multiprocessing, subprocess, sys, threading
import torch

def work(count):
    x = torch.ones(2)
    for _ in range(count - 1):
        x = x + 1

if __name__ == "__main__":
    for method, count in (("fork", 11), ("spawn", 12)):
        child = multiprocessing.get_context(method).Process(target=work, args=(count,))
        work(1)
        child.start()
        child.join()
    subprocess.run([sys.executable, "-c", "import script; script.work(13)"], check=True)
    thread = threading.Thread(target=work, args=(12,))
    thread.start()
    thread.join()
"""


def test_threads_and_child_processes_are_covered(python):
    result = python(CHILDREN, COMPMODE=" ON ", COMPMODE_DEVICES="cpu")
    assert result.returncode == 0, result.stderr
    assert [f"ok. {count} op calls checked" in result.stderr for count in (11, 12, 13, 14)] == [True] * 4


def test_hook_imports_nothing_while_the_variable_is_unset(python):
    assert python("import sys; print([m for m in sys.modules if 'compmode' in m])").stdout.strip() == "[]"


def test_hook_waits_for_torch_and_says_if_it_never_came(python):
    result = python("import sys; print('torch' in sys.modules)", COMPMODE="log")
    assert result.stdout.strip() == "False"
    assert "NOTHING WAS CHECKED" in result.stderr


@pytest.mark.parametrize("module", ["torch", "compmode"])
def test_bad_value_fails_the_import(python, module):
    result = python(f"print('started'); import {module}; print('ran')", COMPMODE="lgo")
    assert (result.returncode, result.stdout.split()) == (1, ["started"])
    assert "'lgo': did you mean 'log'" in result.stderr


def test_raise_mode_and_instrument_from_the_settings_file(python, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.compmode]\ninstrument = ["mylib"]\n')
    (tmp_path / "mylib.py").write_text("import torch\ndef neg(x): return x + 0\n")
    result = python(
        "from mylib import neg\nimport compmode, torch\n"
        "compmode.register_golden('mylib.neg')(torch.neg)\nneg(torch.ones(2))\n",
        COMPMODE="raise",
    )
    assert result.returncode == 1
    assert "MismatchError: mylib.neg is wrong" in result.stderr


def test_unmet_requirement_fails_the_process(python):
    result = python(
        "import compmode.checkers, torch; torch.ones(2)", COMPMODE="log", COMPMODE_REQUIRE="aten.mm"
    )
    assert result.returncode == 1
    assert "no call that matches 'aten.mm'" in result.stderr
