"""Two executions that cut the same tokens into other calls."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import compmode
from benchmarks import generation
from tests.modules.runs import compared, diff, record

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def llama():
    return generation.built("llama")


def each_alone(model, prompts):
    return lambda: [model(prompt[None]) for prompt in prompts]


def padded(prompts, side):
    ids, mask = (
        nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side=side)
        for each in (prompts, list(map(torch.ones_like, prompts)))
    )
    return {"input_ids": ids, "attention_mask": mask}


def packed(model, prompts, **options):
    positions = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
    return model(torch.cat(prompts)[None], position_ids=positions[None], use_cache=False, **options)


def in_chunks(model, prompts):
    for prompt in prompts:
        cache = transformers.DynamicCache()
        for chunk in prompt.split(4):
            model(chunk[None], past_key_values=cache)


LAYOUTS = {
    "right": lambda model, prompts: model(**padded(prompts, "right")),
    "left, with shifted positions": lambda model, prompts: model(**padded(prompts, "left")),
    "packed": packed,
    "chunked": in_chunks,
    "reversed": lambda model, prompts: each_alone(model, prompts[::-1])(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_agrees_and_shows_a_fault(layout, llama):
    model, prompts = llama
    status, said = compared(each_alone(model, prompts), lambda: LAYOUTS[layout](model, prompts))
    assert status == 0, said
    assert "log-probs of the 23 tokens that followed" in said
    faulty = copy.deepcopy(model)
    faulty.model.layers[1].post_attention_layernorm.variance_epsilon = 0.01
    record("c", lambda: LAYOUTS[layout](faulty, prompts))
    status, said = diff("a", "c")
    assert status == 1
    assert "first beyond rounding in model.layers.1.post_attention_layernorm" in said
    assert "its variance_epsilon is 0.01 in B, and 1e-06 in A" in said


def test_shifted_positions_are_named_where_they_matter():
    model, prompts = generation.built("gpt2")
    status, said = compared(each_alone(model, prompts), lambda: model(**padded(prompts, "left")))
    assert (status, "beyond rounding in transformer (step 0): input[0] of transformer.wpe" in said) == (
        1,
        True,
    )


def test_packed_sequences_that_see_each_other_are_named(llama):
    model, prompts = llama
    mask = torch.ones(1, sum(map(len, prompts)), dtype=torch.long)
    status, said = compared(each_alone(model, prompts), lambda: packed(model, prompts, attention_mask=mask))
    assert status == 1
    assert re.search(r"beyond rounding in model.layers.0.self_attn .* at token 0 of sequence 1", said)


def test_one_sequence_against_its_batch(llama):
    model, prompts = llama
    status, said = compared(each_alone(model, prompts[1:2]), lambda: model(**padded(prompts, "right")))
    assert (status, "rows with no partner: 21 tokens only in B" in said) == (0, True), said


def test_other_tokens_are_never_said_to_agree(llama):
    model, prompts = llama
    status, said = compared(each_alone(model, prompts[:1]), each_alone(model, prompts[1:2]))
    assert status == 2
    assert said.startswith("compmode: INCOMPLETE: no activation was compared (the calls of LlamaForCausalLM")
    record("c", each_alone(model, [prompts[0].index_fill(0, torch.tensor(5), 3)]))
    status, said = diff("a", "c")
    assert (status, "first at token 5 of sequence 0" in said) == (1, True)


@pytest.mark.parametrize(
    ("name", "dtype", "fault"),
    [
        ("mistral", torch.float32, generation.window),
        ("mixtral", torch.bfloat16, generation.scale),
        ("mamba", torch.float32, generation.stale),
        ("gpt2", torch.bfloat16, generation.position),
    ],
)
def test_generate_against_one_forward(name, dtype, fault):
    model, prompts = generation.built(name, dtype)
    healthy = generation.compared(model, prompts)
    assert not healthy.beyond, "\n".join(healthy.lines())
    assert healthy.exit_status == 0 or dtype is torch.bfloat16  # on some processor a router's choice may tip
    path = generation.places(model)[fault][0]
    first = generation.compared(model, prompts, fault(model.get_submodule(path))).beyond[0]
    assert first.owner_name == path
    assert first.first_row(first.allowed).position >= min(map(len, prompts))


def test_two_generations_are_compared_up_to_where_they_part(llama):
    model, prompts = llama

    def generate(**options):
        return model.generate(prompts[0][None], min_new_tokens=6, max_new_tokens=6, **options)[0]

    greedy = generate()
    other = generate(bad_words_ids=[greedy[10:13].tolist()])
    status, said = compared(generate, lambda: generate(bad_words_ids=[greedy[10:13].tolist()]))
    assert status == 0, said
    assert f"after token 11 of sequence 0, A goes on with id {greedy[12]} and B with id {other[12]}" in said
    logits = model(greedy[None]).logits[0, 11]
    assert f"by {logits[greedy[12]] - logits[other[12]]:.2g} in A" in said


def test_the_gap_in_log_probs_and_the_map(llama):
    model, prompts = llama
    faulty, ids = copy.deepcopy(model), prompts[0]
    faulty.model.layers[2].mlp.register_forward_hook(lambda _, __, y: y.index_fill(1, torch.tensor(6), 0))
    status, said = compared(lambda: model(ids[None]), lambda: faulty(ids[None]))
    a, b = (each(ids[None]).logits[0, 6].log_softmax(0)[ids[7]] for each in (model, faulty))
    assert status == 1
    assert f"at most by {abs(a - b):.2g}, after token 6 of sequence 0" in said
    assert "which is not rounding alone" in said
    page = Path("compmode-diff/run-1.html").read_text()
    found = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["layerMap"]
    cells = dict(zip(found["layers"], found["cells"], strict=True))
    assert [cell > 0.1 for cell in cells["model.layers.2.mlp"]] == [n == 6 for n in range(9)]
    assert max(cells["model.layers.1.mlp"]) < 1e-5


def test_rows_past_the_budget_are_not_said_to_agree(llama):
    model, prompts = llama
    status, said = compared(each_alone(model, prompts), lambda: in_chunks(model, prompts), report_budget=1)
    assert status == 2
    assert "no activation was compared (values past report_budget" in said


class Engine(nn.Module):
    """It takes the tokens of all its sequences in one line. Each is mixed with the one before it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.cache = nn.Embedding(50, 8), nn.Linear(8, 50), {}

    def forward(self, input_ids, positions, owners):
        mixed = []
        for x, position, owner in zip(self.embed(input_ids), positions.tolist(), owners, strict=True):
            self.cache[owner, position] = x
            mixed.append(x + self.cache.get((owner, position - 1), 0))
        return self.head(torch.stack(mixed))


@pytest.mark.parametrize("is_faulty", [False, True])
def test_an_engine_whose_batch_changes_from_call_to_call(is_faulty):
    ids = {"p": torch.arange(1, 7), "q": torch.arange(11, 15)}

    def run(*calls):
        engine = Engine()
        for call in calls:
            rows = [(name, n) for name, first, end in call for n in range(first, end)]
            owners = [name if n < 5 or not is_faulty or len(calls) == 1 else "q" for name, n in rows]
            engine(
                torch.stack([ids[name][n] for name, n in rows]), torch.tensor([n for _, n in rows]), owners
            )

    calls = (
        [("p", 0, 3)],
        [("q", 0, 2), ("p", 3, 4)],
        [("p", 4, 5), ("q", 2, 3)],
        [("q", 3, 4)],
        [("p", 5, 6)],
    )
    status, said = compared(lambda: run([("p", 0, 6), ("q", 0, 4)]), lambda: run(*calls))
    assert (status, "first at token 5 of sequence 0" in said and is_faulty) == (is_faulty, is_faulty), said
    assert "no partner" not in said


class Decoder(nn.Module):
    def __init__(self, model, prompt):
        super().__init__()
        self.lm, self.prompt = model, prompt

    def forward(self, ids):
        cache = transformers.DynamicCache()
        parts = ids.split([self.prompt, *[1] * (ids.shape[1] - self.prompt)], 1)
        return torch.cat([self.lm(part, past_key_values=cache).logits for part in parts], 1)


def test_compare_modules_joins_the_calls_of_a_decoding_loop(llama):
    model, prompts = llama
    ids, candidate = prompts[0][None], Decoder(copy.deepcopy(model), 5)
    run = compmode.compare_modules(ids, Decoder(model, 9), candidate)
    assert run.ok, run.summary()
    with generation.scale(candidate.lm.model.layers[1].self_attn):
        (culprit,) = compmode.compare_modules(ids, Decoder(model, 9), candidate).culprits
    assert culprit.module == "lm.model.layers.1.self_attn"
    assert "first at token 5 of sequence 0" in culprit.detail


def test_compare_modules_leaves_out_padding_and_nothing_else(llama):
    model, prompts = copy.deepcopy(llama)
    del model.model.layers[1:]
    eager, inputs = copy.deepcopy(model), padded(prompts, "left")
    eager.set_attn_implementation("eager")
    run = compmode.compare_modules(inputs, model, eager, gradients=True)
    assert run.ok, run.summary()
    eager.model.layers[0].self_attn.scaling *= 1.1
    (culprit,) = compmode.compare_modules(inputs, model, eager).culprits
    assert culprit.module == "model.layers.0.self_attn"
    assert "its scaling is 0.275 in the candidate, and 0.25 in the reference" in culprit.diagnosis


class Table(nn.Module):
    def forward(self, x, base):
        return (x * base).cos()


class Tables(nn.Module):
    def __init__(self, bases):
        super().__init__()
        self.table, self.bases = Table(), bases

    def forward(self, x):
        return sum(base * self.table(x, base) for base in self.bases)


def test_calls_in_another_order_are_paired_by_their_arguments():
    x = torch.randn(4, 8)
    assert compared(lambda: Tables((1, 2))(x), lambda: Tables((2, 1))(x))[1].startswith(
        "compmode: the runs have the same bits"
    )
    assert compmode.compare_modules(x, Tables((1, 2)), Tables((2, 1))).ok


class Router(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, scores):
        return scores, (scores.argmax(-1, keepdim=True) + self.shift) % 4


class Experts(nn.Module):
    """Token 7 gives its two best experts scores that are `margin` apart."""

    def __init__(self, margin, shift=0, factor=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.router, self.experts = nn.Embedding(20, 4), Router(shift), nn.Embedding(4, 8)
        self.embed.weight[7], self.factor = torch.tensor([1, 1 + margin, 0, 0]), factor

    def forward(self, input_ids, start=0):
        return self.experts(self.router(self.embed(input_ids))[1][..., 0]) * self.factor


@pytest.mark.parametrize(
    ("first", "changes", "status", "says"),
    [
        (1, {}, 0, "tipped a close choice of router at token 6 of sequence 0, so 2 rows of 8"),
        (5, {}, 2, "so 6 rows of 8"),
        (1, {"factor": 1.01}, 1, "first beyond rounding in Experts"),
        (1, {"shift": 1}, 1, "first beyond rounding in router"),
    ],
)
def test_a_sequence_is_judged_up_to_a_tie_that_the_scores_prove(first, changes, status, says):
    ids, whole, stepping = torch.arange(first, first + 8)[None], Experts(-1e-6), Experts(1e-6, **changes)
    found, said = compared(lambda: whole(ids), lambda: [stepping(ids[:, n : n + 4], n) for n in (0, 4)])
    assert (found, says in said) == (status, True), said
