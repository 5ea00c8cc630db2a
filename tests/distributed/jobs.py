"""Real jobs on loopback. One launch runs many scenarios, since starting Python costs more than they do."""

import contextlib
import datetime
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from tests.reports.processes import environment

LIMIT = 280


def launch(command, folder, **variables):
    """Runs a command, and ends all that it started if it takes too long."""
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", **variables)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=folder, env=variables, text=True, start_new_session=True, **pipes
    ) as job:
        try:
            out, err = job.communicate(timeout=LIMIT)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)  # torchrun passes it on to its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(40)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, job.returncode, out, err)


def scenarios_of(module):
    return [name for name in vars(module) if name.startswith("scenario_")]


class Job:
    """Runs each `scenario_*(rank)` of a module on every rank, in order."""

    def __init__(self, module, size, folder):
        self.folder, self._size = folder, size
        self.done = launch([sys.executable, "-m", __name__, module.__name__, str(size)], folder)

    def require(self, name):
        for rank in range(self._size):
            path = self.folder / f"{name}.{rank}.json"
            assert path.exists(), f"rank {rank} never finished it:\n{self.done.stderr[-3000:]}"
            failure = json.loads(path.read_text())
            assert failure is None, f"on rank {rank}:\n{failure}"


def _rank(module, names, rank, size):
    import torch
    import torch.distributed as dist

    store = dist.FileStore("store", size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=60)
    )
    for name in names:
        torch.manual_seed(rank)
        failure = None
        try:
            getattr(module, name)(rank)
        except Exception:
            failure = traceback.format_exc()
        Path(f"{name}.{rank}.json").write_text(json.dumps(failure))


def _main(module_name, size, *only):
    import torch._dynamo  # noqa: F401  # imported once, for all the ranks

    module = importlib.import_module(module_name)
    names = only or scenarios_of(module)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_rank, args=(module, names, rank, int(size))) for rank in range(int(size))]
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]


if __name__ == "__main__":
    _main(*sys.argv[1:])
