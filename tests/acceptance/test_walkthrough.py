import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_command_prints_what_the_page_says(tmp_path):
    shutil.copytree(ROOT / "examples/walkthrough", tmp_path, dirs_exist_ok=True)
    page = (ROOT / "docs/walkthrough.md").read_text()
    sources = "".join(path.read_text() for path in tmp_path.glob("*.py"))
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        assert re.sub(r"  # .*", "", block) in sources
    commands = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL)).split("$ ")[1:]
    assert len(commands) == 6
    variables = {**os.environ, "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"}
    for command, *expected in map(str.splitlines, commands):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        for line in expected:
            assert line == "..." or line in done.stdout, f"{command}\n{done.stdout}{done.stderr}"
