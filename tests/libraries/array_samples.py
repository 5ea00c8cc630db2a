"""Runs the calls in array_samples.txt, which JAX and MLX share."""

import dataclasses
import re
from pathlib import Path

import numpy as np

import compmode
from compmode.session.session import Session

_TEXT = Path(__file__).with_suffix(".txt").read_text()
_SECTIONS = dict(re.findall(r"^\[(\w+)\]\n(.*?)(?:\n\n|\Z)", _TEXT, re.S | re.M))
_SHAPES = {"v": 8, "w": (8, 3), "t": (2, 3, 8), "square": (8, 8), "wide": (4, 512)}
_SHAPES |= {"image": (2, 6, 6, 4), "kernel": (6, 3, 3, 4)}


def calls(*sections):
    for line in (line for name in sections for line in _SECTIONS[name].splitlines()):
        names, _, call = line.partition(": ")
        if call and names.replace(" ", "_").isidentifier():
            yield from (
                call.replace(".f(", f".{name}(").replace(".f)", f".{name})") for name in names.split()
            )
        else:
            yield line


def arguments(array, dtype, seed=0):
    """`array` makes one of the library's from NumPy's."""
    random = np.random.default_rng(seed)
    floats = {
        "a": 2 * random.normal(size=(5, 8)),
        "b": random.normal(size=(5, 8)),
        "p": random.uniform(0.05, 9, (5, 8)),
        "u": random.uniform(-0.99, 0.99, (5, 8)),
        "tenths": random.integers(-5, 6, (5, 8)) / 10,
        "odd": [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 3e4],
        "one": random.normal(),
        **{name: random.normal(size=shape) for name, shape in _SHAPES.items()},
    }
    others = {
        "square32": random.normal(size=(8, 8)).astype(np.float32),
        "z": (random.normal(size=(3, 4)) + 1j * random.normal(size=(3, 4))).astype(np.complex64),
        "m": (random.random((5, 8)) < 0.6) | np.eye(5, 8, dtype=bool),
        "i": np.int32([1, 0, -1, 1]),
        "far": np.int32([2, 11, -20, -1]),
        "places": random.integers(0, 8, (5, 3), np.int32),
        "big": random.integers(250, 999, 8, np.int32),
        "n": random.integers(-50, 50, (5, 8), np.int32),
        "k": np.int32([1, -2, 3, -4, 5, -6, 7, 8]),
        "bytes_": random.integers(0, 256, 8, np.uint8),
        "words": random.integers(0, 2**32, 8, np.uint32),
    }
    return {
        **{name: array(np.asarray(values, np.float32)).astype(dtype) for name, values in floats.items()},
        **{name: array(values) for name, values in others.items()},
        "dtype": dtype,
        "np": np,
    }


def run_each(sources, names, monkeypatch):
    """The complaints about each call, and the names of the ops that they reached."""
    reached, complaints, execute = set(), {}, Session.execute
    monkeypatch.setattr(Session, "execute", lambda self, call: reached.add(call.name) or execute(self, call))
    with compmode.comparison_mode() as run:
        for source in sources:
            checked, mismatches, unchecked = run.checked, run.mismatch_count, run.unchecked
            eval(source, names)
            found = [*run.mismatches[mismatches:], *(u for u in run.unchecked if u not in unchecked)]
            if found or run.checked == checked:
                complaints[source] = found
    return complaints, reached


def missed_faults(sources, names, array_type, spoil, monkeypatch):
    """The ops that pass although `spoil` made their output wrong. Each op is spoilt once."""
    spoilt, missed, execute = set(), [], Session.execute

    def with_fault(session, call):
        def run():
            result = call.run()
            if call.name in spoilt or call.writes or not isinstance(result, array_type) or not result.size:
                return result
            spoilt.add(call.name)
            faulty.append(call.name)
            return spoil(result)

        faulty, before = [], session.run.culprit_count
        session.explains = False  # a diagnosis costs more than all the rest
        result = execute(session, dataclasses.replace(call, run=run))
        if faulty:
            missed.extend(faulty if session.run.culprit_count == before else ())
        return call.run() if faulty else result

    monkeypatch.setattr(Session, "execute", with_fault)
    with compmode.comparison_mode(levels="local"):
        for source in sources:
            eval(source, names)
    assert len(spoilt) > 100
    return missed
