"""Writes reproducers into a folder, within a budget, and never over an earlier one."""

from __future__ import annotations

import contextlib
import itertools
import re
import shutil
from collections.abc import Hashable
from pathlib import Path

from compmode.capture.call import Bundle
from compmode.repro.case import Case, NoReproducer

_MOST_FILES = 100
_LONGEST_OP = 60


def file_name(op: str, test: str, call: int) -> str:
    """A reproducer's name, which pytest can import on any file system, whatever the op is called."""
    words = f"{op.removesuffix('.default')[-_LONGEST_OP:]} {test} call {call}"
    return "_".join(["test", *re.findall("[A-Za-z0-9]+", words)])


class Reproducers:
    def __init__(self, folder: Path, budget: int, name: str = "") -> None:
        self.budget = budget
        self._folder = folder
        self._name = name
        self._seen: set[Hashable] = set()

    def is_new(self, culprit: Hashable) -> bool:
        if culprit in self._seen or len(self._seen) >= _MOST_FILES:
            return False
        self._seen.add(culprit)
        return True

    def anew(self) -> Reproducers:
        """For a caller that tells culprits apart by itself."""
        self._seen.clear()
        return self

    def write(self, case: Case, name: str, message: str) -> Path:
        from compmode.repro import encoding, script  # a healthy run never needs safetensors

        data = encoding.to_bytes(case)
        if len(data) > self.budget:
            raise NoReproducer("its tensors would pass report_budget")
        script.source(case, "", message)  # it refuses what cannot be imported, before any file is made
        made: list[Path] = []
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            test = self._claim(self._name or name)
            made = [test, test.with_suffix(".safetensors")]
            made[1].write_bytes(data)
            test.write_text(script.source(case, made[1].name, message), encoding="utf-8")
        except OSError as error:
            for path in made:
                with contextlib.suppress(OSError):
                    path.unlink()
            raise NoReproducer(f"{self._folder} cannot be written: {error.strerror}") from error
        self.budget -= len(data)
        return test

    def write_bundle(self, bundle: Bundle, name: str = "") -> Path:
        size = sum(map(len, bundle.files.values()))
        if size > self.budget:
            raise NoReproducer("its tensors would pass report_budget")
        test = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            test = self._claim(self._name or name)
            for inner, data in bundle.files.items():
                path = test.with_suffix("") / inner
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            test.write_text(bundle.test, encoding="utf-8")
        except OSError as error:
            if test is not None:
                shutil.rmtree(test.with_suffix(""), ignore_errors=True)
                test.unlink(missing_ok=True)
            raise NoReproducer(f"{self._folder} cannot be written: {error.strerror}") from error
        self.budget -= size
        return test

    def _claim(self, stem: str) -> Path:
        """Creating the file is what reserves its name, also against other processes."""
        for number in itertools.count(1):
            path = self._folder / (f"{stem}.py" if number == 1 else f"{stem}_{number}.py")
            if path.with_suffix("").exists():  # a bundle's folder, whose test was moved away
                continue
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        return path
