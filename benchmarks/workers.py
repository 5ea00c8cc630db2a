"""Runs jobs in worker processes, so that one which dies or hangs costs one row."""

import multiprocessing
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Died(NamedTuple):
    why: str


def _serve(function, pipe):
    while True:
        pipe.send(function(*pipe.recv()))


def in_workers(function, jobs, count, job_seconds, total_seconds=float("inf")):
    """Each job's `function(*job)`, or `Died`. Jobs not begun within `total_seconds` are left out."""
    waiting, results, deadline = queue.SimpleQueue(), {}, time.monotonic() + total_seconds
    for job in (*jobs, *[None] * count):
        waiting.put(job)

    def drive(_):
        context, worker = multiprocessing.get_context("spawn"), None
        while (job := waiting.get()) is not None and time.monotonic() < deadline:
            if worker is None:
                pipe, theirs = context.Pipe()
                worker = context.Process(target=_serve, args=(function, theirs))
                worker.start()
                theirs.close()
            try:
                pipe.send(job)
                results[job] = pipe.recv() if pipe.poll(job_seconds) else Died(f"over {job_seconds} s")
            except (EOFError, OSError):
                worker.join()
                results[job] = Died(f"exit status {worker.exitcode}")
            if isinstance(results[job], Died):
                worker.kill()
                worker = None
        if worker is not None:
            worker.kill()

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(drive, range(count)))
    return {job: results[job] for job in jobs if job in results}
