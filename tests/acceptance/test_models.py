import contextlib

import pytest
import torch
import transformers

import compmode
from benchmarks import models
from compmode import sim

DISTILGPT2 = "distilbert/distilgpt2"


@pytest.mark.parametrize(("device", "dtype"), [("sim", torch.float32), ("cpu", torch.bfloat16)])
def test_healthy_distilgpt2_has_every_op_checked(device, dtype):
    forward = models.pretrained(DISTILGPT2, device, dtype)
    with compmode.comparison_mode(devices=device, require=["*attention*", "lm_head"]) as run:
        logits = forward().logits
    assert run.ok, run.summary()
    assert not run.unchecked
    assert torch.equal(logits.cpu(), forward().logits.cpu())


def test_one_faulty_call_in_distilgpt2_is_the_only_culprit():
    forward = models.pretrained(DISTILGPT2, "sim", torch.bfloat16)
    with compmode.comparison_mode() as run, sim.fault("scale", "addmm", calls=14):
        forward()
    (culprit,) = run.culprits
    assert (culprit.op, culprit.module) == ("aten.addmm.default", "transformer.h.3.mlp.c_fc")
    assert "torch.addmm(" in culprit.stack[-1].line
    assert "model(**inputs)" in str(culprit)


def test_kv_cache_fault_from_token_300_is_found_in_its_step():
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=320, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None
    )
    model = transformers.GPT2LMHeadModel(config).to("sim").eval()
    prompt = torch.zeros(1, 1, dtype=torch.long, device="sim")

    def cache_is_long(parts, dim=0):
        return parts[0].dim() == 4 and parts[0].shape[2] >= 300

    with (
        compmode.comparison_mode(steps="295:305") as run,
        sim.fault("tail_tile", "cat", dim=2, when=cache_is_long),
    ):
        model.generate(prompt, max_new_tokens=310, do_sample=False, pad_token_id=1)
    first = run.culprits[0]
    assert (first.op, first.module, first.step) == ("aten.cat.default", "transformer.h.0.attn", 300)
    assert "step 300" in str(first)
    assert {m.step for m in run.culprits} == set(range(300, 305))


def test_training_under_autocast_is_healthy():
    train = models.training("sim", torch.bfloat16, steps=3)
    with compmode.comparison_mode() as run:
        train()
    assert run.ok, run.summary()


def test_three_faults_in_distilgpt2_are_repaired_and_ranked():
    forward = models.pretrained(DISTILGPT2, "sim", torch.bfloat16)
    faults = {
        "transformer.h.0.mlp.c_fc": lambda: sim.fault("scale", "addmm", calls=2, factor=0.9),
        "transformer.h.2.attn.c_attn": lambda: sim.fault("offset", "addmm", calls=8, amount=0.1),
        "transformer.h.5.mlp.c_proj": lambda: sim.fault("scale", "addmm", calls=23, factor=-2),
    }

    def logits(*modules):
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(faults[module]())
            return forward().logits

    healthy = logits().cpu().double()
    effect = {module: (logits(module).cpu() - healthy).norm() for module in faults}
    assert logits(*faults)[0, -1].argmax().item() != healthy[0, -1].argmax()
    with compmode.comparison_mode(repair=True) as run:
        repaired = logits(*faults)
    assert [culprit.module for culprit in run.culprits] == list(faults)
    assert repaired[0, -1].argmax().item() == healthy[0, -1].argmax()
    ranked = compmode.blame(lambda: logits(*faults))
    assert [entry.module for entry in ranked] == sorted(faults, key=effect.get, reverse=True)
