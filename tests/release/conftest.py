import shutil

import pytest

from tests.release.common import HERE, RELEASES

collect_ignore_glob = ["v[0-9]*"]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """Works in a copy of one release's files, with the user's modules that they name on the path."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(HERE / "user")
    return folder
