import pytest

from compmode.cli import main


@pytest.mark.parametrize(("flags", "words"), [([], "missing.py"), (["--seconds", "-1"], "--seconds")])
def test_bad_use_is_one_line(tmp_path, capsys, flags, words):
    assert main(["shrink", str(tmp_path / "missing.py"), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
