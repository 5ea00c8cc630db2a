"""A captured call is plain data: it gets the same verdict where its device does not exist."""

import pickle

import torch
import torch.nn.functional as F

import compmode
from compmode import sim
from compmode.capture.capturing import Capture

ELSEWHERE = """
import pickle, sys, torch
from compmode.checks.levels import Check

for call in pickle.load(open("calls.pickle", "rb")):
    verdict = Check(call).verdict()
    print(call.name, type(verdict).__name__, getattr(getattr(verdict, "finding", None), "detail", ""))
assert "compmode.sim" not in sys.modules and not hasattr(torch, "sim")
assert not [name for name in sys.modules if name.startswith(("compmode.capture", "compmode.session"))]
"""


def test_a_pickled_call_gets_the_same_verdict_in_a_process_with_no_device(python, tmp_path, monkeypatch):
    calls, finish = [], Capture.finish
    # At once, since a call's inputs are the host's copies, which later calls bring up to date.
    monkeypatch.setattr(Capture, "finish", lambda *args: calls.append(pickle.dumps(c := finish(*args))) or c)
    # A call that passes on a plan cached by an earlier run is never captured.
    monkeypatch.setattr("compmode.session.checking._plan_key", lambda *_: None)
    x = torch.randn(40, 40)
    with sim.fault("tail_tile"), sim.fault("scale", "gelu"), compmode.comparison_mode(levels="local") as run:
        y = x.to("sim", torch.bfloat16)
        F.gelu(y @ y).add_(1).topk(3)
        F.layer_norm(y, (40,)) % 0.1
        torch.as_strided_copy(torch.rand(64, device="sim")[4::2], (8,), (3,))
    captured = list(map(pickle.loads, calls))
    (tmp_path / "calls.pickle").write_bytes(pickle.dumps(captured))
    wrong = {culprit.call: f"Wrong {culprit.detail}" for culprit in run.culprits}
    result = python(ELSEWHERE)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [f"{c.name} {wrong.get(c.number, 'Right ')}" for c in captured]
    assert (len(captured), len(wrong)) == (run.checked, 2)
