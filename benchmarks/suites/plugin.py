"""The pytest plugin. It collects once and runs the tests in forks, so that a crash or a hang costs one test.

A test is run in one of three ways: "plain", "checked" in a run, or "passive" under a dispatch mode that does
nothing. Its row holds how it ended, and whatever it gave to `record_property`.
"""

import contextlib
import faulthandler
import gc
import importlib.util
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from _pytest.runner import runtestprotocol
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.suites.scoring import JOB, Job, is_eligible, load, went_wrong

# A test that waits uses no CPU time, so the clock limits it too, with room for a busy machine.
CLOCK_FACTOR = 8


class Passive(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def checked(row):
    import compmode

    run = None
    try:
        with compmode.comparison_mode(devices="cpu", diagnose=0, on_mismatch="log", report=False) as run:
            yield
    finally:
        if run is not None:
            row["checked"] = run.checked
            row["alarms"] = [[each.op, str(each)[:1500]] for each in run.mismatches[:3]]
            row["unchecked"] = [[each.op, each.reason, each.count] for each in run.unchecked]


WAYS = {"plain": contextlib.nullcontext, "checked": checked, "passive": lambda row: Passive()}


def in_fork(function):
    """Calls `function` in a fork, ends whatever that started, and returns its exit status."""
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)


def warm_up(way):
    """Pays once for the imports that would otherwise count against the first test of every fork."""
    for name in ("torch._dynamo", "torch.fx.experimental.symbolic_shapes", "torch.distributed.tensor"):
        importlib.import_module(name)
    with WAYS[way]({}):
        layer = torch.nn.Linear(2, 2)
        layer(torch.ones(2)).sum().backward()
        torch.testing.assert_close(layer.weight, layer.weight)
    gc.freeze()  # Many tests call the collector, which would otherwise walk all of torch.


def explain(error, path):
    """The `error` is the same for two failures of one cause, so it leaves out addresses and other numbers."""
    frames = traceback.extract_tb(error.__traceback__)
    line = next((frame.lineno for frame in frames if frame.filename == path), "?")
    message = traceback.format_exception_only(error)
    gist = re.sub(r"0x\w+|\d+", "#", message[0].splitlines()[0])[:200]
    text = "".join(part[:1200] for part in traceback.format_list(frames[-8:]) + message)
    return {"error": f"line {line}: {gist}", "text": text}


class Runner:
    def __init__(self, job):
        self.job, self.way, self.row = job, "plain", {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        with WAYS[self.way](self.row):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        # Pytest takes seconds to format a failure in a long file, and the standard library does not.
        item.repr_failure = item._repr_failure_py = lambda *_, **__: "failed"
        report = yield
        if report.failed and self.row["status"] != "failed":
            self.row.update(status="failed", error="unexpected success", text=str(report.longrepr))
            if call.excinfo:
                self.row.update(explain(call.excinfo.value, str(item.path)))
        elif report.skipped and self.row["status"] == "passed":
            self.row["status"] = "skipped"
        return report

    def run_one(self, item, following, limit):
        self.row = {"status": "passed"}
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, limit)
        signal.setitimer(signal.ITIMER_REAL, limit * CLOCK_FACTOR)
        runtestprotocol(item, log=False, nextitem=following)
        seconds = round(time.process_time() - start, 4)
        return {**self.row, "seconds": seconds, "recorded": {k: str(v) for k, v in item.user_properties}}

    def run_all(self, items, alone):
        """The rows of `items`. A failure may leave anything behind, so the next test gets a new fork."""
        limit = self.job.limit if self.way != "plain" or alone else 3 * self.job.slow
        rows = []
        while rest := items[len(rows) :][: 1 if alone else None]:
            with tempfile.TemporaryFile("a+") as answers, tempfile.TemporaryFile("a+") as stack:

                def serve(rest=rest, answers=answers, stack=stack):
                    faulthandler.enable(stack)
                    for number in (signal.SIGPROF, signal.SIGALRM):
                        faulthandler.register(number, stack, chain=True)
                    for item, following in zip(rest, [*rest[1:], None], strict=True):
                        row = self.run_one(item, following, limit)
                        print(json.dumps(row), file=answers, flush=True)
                        if row["status"] == "failed":
                            break

                start, status = sum(os.times()[2:4]), in_fork(serve)
                answers.seek(0)
                stack.seek(0)
                new = [json.loads(line) for line in answers]
                if len(new) < len(rest) and not (new and new[-1]["status"] == "failed"):
                    hung = -status in (signal.SIGPROF, signal.SIGALRM)
                    new.append(
                        {
                            "status": "hung" if hung else "crashed",
                            "error": "out of time" if hung else f"exit status {status}",
                            "text": stack.read(2000),
                            "seconds": sum(os.times()[2:4]) - start - sum(row["seconds"] for row in new),
                        }
                    )
                rows += new
        return {item.nodeid: row for item, row in zip(items, rows, strict=True)}

    def measure(self, way, items, alone=False):
        """Each way has its own fork, so that nothing of compmode is ever loaded under a plain test."""
        if not items:
            return {}
        with tempfile.TemporaryFile("a+") as answer:

            def work():
                self.way = way
                warm_up(way)
                print(json.dumps(self.run_all(items, alone)), file=answer, flush=True)

            if status := in_fork(work):
                pytest.exit(f"the {way} tests could not be started: exit status {status}", 3)
            answer.seek(0)
            return json.load(answer)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        job = self.job
        items = [item for item in session.items if zlib.crc32(item.nodeid.encode()) % job.every == 0]
        if not items:
            pytest.exit("no test was collected", 5)
        # This waits until after collection, which puts the suite's own root first on the path.
        sys.path.insert(0, job.engine)
        if Path(job.engine) not in Path(importlib.util.find_spec("compmode").origin).parents:
            pytest.exit(f"compmode would not come from {job.engine}", 4)
        warm_up("plain")
        plain = load(job.plain_file)
        plain |= self.measure("plain", [item for item in items if item.nodeid not in plain])
        Path(job.plain_file).write_text(json.dumps(plain))
        if job.plain_only:
            return True

        items = [item for item in items if is_eligible(plain[item.nodeid], job.slow)]
        rows = load(job.checked_file) if job.again else {}
        if job.again:
            wrong = {name for name, row in rows.items() if went_wrong(plain[name], row)}
            items = [item for item in items if item.nodeid in wrong]
        rows |= self.measure("checked", items)

        # These two controls tell compmode's doing from a flaky test, and from what any dispatch mode does.
        wrong = [item for item in items if went_wrong(plain[item.nodeid], rows[item.nodeid], alarms=False)]
        for way in ("plain", "passive"):
            for name, row in self.measure(way, wrong, alone=True).items():
                rows[name][way] = row
        Path(job.checked_file).write_text(json.dumps(rows))
        return True


def pytest_configure(config):
    job = Job(**json.loads(os.environ.pop(JOB)))
    config.pluginmanager.register(Runner(job))
    if importlib.util.find_spec("hypothesis"):
        from hypothesis import HealthCheck, settings

        # Both halves must draw the same examples, and neither may fail for being slow.
        options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
        settings.register_profile("suites", derandomize=True, max_examples=3, **options)
        settings.load_profile("suites")


def pytest_collectstart():
    torch.default_generator.manual_seed(0)  # Some modules make tensors on import.
    random.seed(0)
    np.random.seed(0)
