"""Threads, asyncio tasks and checkpointing."""

import asyncio
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import compmode
from compmode import sim
from tests.stress.harness import REPEATS, frozen, like_a_plain_run, process_state, seed, thread_state

wrong = compmode.operation(golden=torch.neg, name="wrong")(torch.clone)
right = compmode.operation(golden=torch.neg, name="right")(torch.neg)


@pytest.fixture
def _hasty_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("_hasty_switching")
def test_threads_share_a_model_each_with_its_own_run_or_none():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to("sim")
    x, start = torch.randn(4, 8, device="sim"), threading.Barrier(4)

    def work(mistakes):
        gradients = torch.autograd.grad(right(model(x)).sum(), list(model.parameters()))
        for _ in range(mistakes):
            wrong(x)
        return frozen(gradients)

    def in_runs(mistakes):
        before, outcomes = thread_state(), []
        start.wait()
        for _ in range(REPEATS):
            with compmode.comparison_mode() as run:
                result = work(mistakes)
            outcomes.append((result, run.checked - mistakes, run.mismatch_count - mistakes))
        assert thread_state() == before
        return outcomes

    def in_none():
        start.wait()
        return [work(5) for _ in range(5 * REPEATS)]

    with compmode.comparison_mode() as alone:
        expected = work(0)
    before = process_state()
    with ThreadPoolExecutor(4) as pool:
        plain, checked = pool.submit(in_none), [pool.submit(in_runs, mistakes) for mistakes in range(3)]
    assert plain.result() == [expected] * 5 * REPEATS
    assert [future.result() for future in checked] == [[(expected, alone.checked, 0)] * REPEATS] * 3
    assert process_state() == before


def test_a_run_cannot_end_on_another_thread():
    mode = compmode.comparison_mode()
    with mode, ThreadPoolExecutor(1) as pool, pytest.raises(compmode.CompmodeError, match="where it began"):
        pool.submit(mode.__exit__, None, None, None).result()


def test_trials_that_overlap_leave_the_warning_filters_alone():
    """The first thread to begin its trial is the first to end it."""
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def trial(arrive, wait_for):
        def golden(x):
            if len(warnings.filters) > len(before["warnings"]):
                arrive.set()
                wait_for.wait(10)
            return x * 3

        with compmode.comparison_mode():
            compmode.operation(golden=golden)(lambda x: x * 3.1)(torch.randn(8))

    before = process_state()
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: (first_in.wait(10), trial(second_in, first_out)))
        trial(first_in, second_in)
        first_out.set()
    second.result()
    assert process_state() == before


@pytest.mark.parametrize("draw", [lambda: float(torch.rand(())), np.random.randn, random.random])
def test_another_threads_draws_are_neither_undone_nor_put_down_to_the_golden(draw):
    seed()
    expected, drawn, is_due = [draw() for _ in range(REPEATS + 1)], [], []
    seed()
    with ThreadPoolExecutor(1) as pool:

        def golden(x):
            if is_due and is_due.pop():
                drawn.append(pool.submit(draw).result(10))
            return -x

        op, x = compmode.operation(golden=golden)(torch.neg), torch.ones(3)
        with compmode.comparison_mode() as run:
            for _ in range(REPEATS):
                is_due.append(True)
                op(x)
    assert [*drawn, draw()] == expected
    assert (run.ok, run.checked) == (True, REPEATS)


def training_step(device, **checkpointing):
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Tanh(), nn.Linear(16, 8)).to(device)
    x = torch.randn(32, 8).to(device).requires_grad_()
    y = checkpoint(lambda x: right(model(x)), checkpoint(model, x, **checkpointing), **checkpointing)
    y.square().sum().backward()
    return y, x.grad, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant, device):
    run = like_a_plain_run(lambda: training_step(device, use_reentrant=reentrant), devices=device)
    assert run.ok, run.summary()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fault_in_the_recomputation_is_found(reentrant):
    with compmode.comparison_mode() as run, sim.fault("scale", "tanh", calls=2):
        training_step("sim", use_reentrant=reentrant)
    assert [(m.op, m.module) for m in run.culprits] == [("aten.tanh.default", "2")]


def in_tasks(*coroutines):
    async def main():
        return await asyncio.gather(*coroutines)

    return asyncio.run(main())


def one_of_each(x):
    (x * 2).sum().backward()
    return right(x.detach())


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("rounds", [(2, 4, 3), (4, 2, 3)])
def test_interleaved_tasks_each_get_their_own_ops(rounds, shared):
    mode = compmode.comparison_mode()
    x = torch.ones(3, device="sim", requires_grad=True)

    async def task(rounds):
        with mode if shared else compmode.comparison_mode() as run:
            for _ in range(rounds):
                x.grad = None
                one_of_each(x)
                await asyncio.sleep(0)
            if rounds == 2:
                wrong(x)
        return run

    before = process_state()
    alone = [in_tasks(task(count))[0] for count in rounds]
    together = in_tasks(*map(task, rounds))
    assert [run.checked for run in together] == [run.checked for run in alone]
    assert [run.ok for run in together] == [count != 2 for count in rounds]
    assert process_state() == before


def test_a_task_keeps_its_options_beside_one_that_skips():
    async def task(**options):
        x = torch.randn(4, 40, device="sim")
        with compmode.comparison_mode(**options) as run:
            await asyncio.sleep(0)
            with sim.fault("scale"):
                x @ x.T
            await asyncio.sleep(0)
        return run.culprit_count

    assert in_tasks(task(), task(steps=9), task(devices=())) == [1, 0, 0]


def test_a_task_belongs_to_the_run_that_started_it():
    async def child():
        await asyncio.sleep(0)
        wrong(torch.ones(2))

    async def parent(children):
        with compmode.comparison_mode() as run:
            await asyncio.gather(*(child() for _ in range(children)))
        return run

    runs = in_tasks(parent(1), parent(2))
    assert [run.culprit_count for run in runs] == [1, 2]
    assert "asyncio task" not in runs[0].summary()


@pytest.mark.parametrize("op", [right, torch.neg])
def test_the_ops_of_a_task_with_no_run_are_checked_and_the_summary_says_so(op):
    x = torch.ones(2, device="sim")

    async def with_a_run():
        with compmode.comparison_mode() as run:
            await asyncio.sleep(0)
        return run

    async def with_none():
        op(x)

    run, _ = in_tasks(with_a_run(), with_none())
    assert run.checked == 1
    assert "asyncio task" in run.summary()
