"""An op with several right answers passes with any of them, and fails with a wrong one."""

import pytest
import torch
import torch.nn.functional as F

import compmode

TIED = torch.tensor([[1.0, 3, 3, 2, 3, 1, 0, 2]])


def passes(kernel, reference, *args):
    try:
        compmode.check(kernel, reference, *args)
    except compmode.MismatchError:
        return False
    return True


@pytest.mark.parametrize(
    ("indices", "ok"), [([4, 2], True), ([4, 4], False), ([4, 3], False), ([4, 8], False)]
)
def test_topk_ties(indices, ok):
    assert passes(lambda x: (x.topk(2).values, torch.tensor([indices])), lambda x: x.topk(2), TIED) is ok


@pytest.mark.parametrize("stable", [False, True])
def test_only_an_unstable_sort_may_reorder_ties(stable):
    def backwards(x):
        values, indices = x.flip(-1).sort(stable=True)
        return values, x.shape[-1] - 1 - indices

    assert passes(backwards, lambda x: x.sort(stable=stable), TIED) is not stable


@pytest.mark.parametrize(("index", "ok"), [(5, True), (2, False)])
def test_pooling_ties_must_stay_in_their_window(index, ok):
    def pool(x):
        return F.max_pool2d(x, 2, return_indices=True)

    assert passes(lambda x: (pool(x)[0], torch.tensor([[[index, 2]]])), pool, torch.ones(1, 2, 4)) is ok


@pytest.mark.parametrize(("winner", "ok"), [(1.0, True), (2.0, True), (3.0, False)])
def test_duplicate_indices(winner, ok):
    def put(values):
        return values.new_zeros(2).index_put((torch.tensor([0, 0]),), values)

    assert passes(lambda values: torch.tensor([winner, 0]), put, torch.tensor([1.0, 2])) is ok


@pytest.mark.parametrize(
    ("factorize", "vectors"),
    [(torch.linalg.svd, (0, 2)), (torch.linalg.qr, (0, 1)), (torch.linalg.eigh, (1,))],
)
def test_factorizations_are_free_in_sign_only(factorize, vectors):
    def changed(factor):
        return lambda x: [
            part * factor if place in vectors else part for place, part in enumerate(factorize(x))
        ]

    x = torch.randn(6, 6)
    assert passes(changed(-1), factorize, x)
    assert not passes(changed(1.001), factorize, x)


@pytest.mark.parametrize(("defined", "ok"), [(1, True), (2, False)])
def test_undefined_casts_are_skipped_element_by_element(defined, ok):
    x = torch.tensor([1.5, torch.nan, torch.inf, 1e20])
    assert passes(lambda x: torch.tensor([defined, 7, 7, 7], dtype=torch.int32), lambda x: x.int(), x) is ok


def test_uninitialised_memory_is_no_excuse_once_it_is_written():
    x = torch.randn(8)
    assert passes(torch.ones_like, torch.empty_like, x)
    assert not passes(torch.ones_like, lambda x: torch.empty_like(x).copy_(x), x)
    assert not passes(torch.ones_like, lambda x: torch.exp(x, out=torch.empty_like(x)), x)


@pytest.mark.parametrize(
    ("kernel", "reference", "ok"),
    [
        (lambda x: torch.rand_like(x).erfinv() * torch.randn_like(x).sign() * 2**0.5, torch.randn_like, True),
        (lambda x: torch.randn_like(x) * 1.1, torch.randn_like, False),
        (lambda x: torch.randn_like(x) + 0.1, torch.randn_like, False),
        (lambda x: torch.rand_like(x).index_fill(0, torch.tensor(0), 1.5), torch.rand_like, False),
        (lambda x: x * (torch.rand_like(x) > 0.25) / 0.75, lambda x: F.dropout(x, 0.25), True),
        (lambda x: x * (torch.rand_like(x) > 0.25), lambda x: F.dropout(x, 0.25), False),
        (lambda x: x * (torch.rand_like(x) > 0.4) / 0.75, lambda x: F.dropout(x, 0.25), False),
    ],
)
def test_random_ops_by_their_distribution(kernel, reference, ok):
    assert passes(kernel, reference, torch.randn(20_000)) is ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [1, 20, 100_000])
def test_healthy_draws_and_reseeding(dtype, count):
    x = torch.empty(count, dtype=dtype)
    with compmode.comparison_mode(devices="cpu") as run:
        for _ in range(2):
            torch.manual_seed(1)
            x.uniform_(-3, 5), x.normal_(100, 2), x.exponential_(2), x.log_normal_(0, 1), x.cauchy_()
            x.geometric_(0.3), x.random_(3, 9), x.random_(), x.bernoulli_(0.01), torch.randperm(count)
            torch.poisson(x.uniform_(0, 5)), x.uniform_().bernoulli(), (x + 0.1).multinomial(500, True)
    assert run.ok, [str(m) for m in run.mismatches]


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x == 0.1,
        lambda x: (x / 0).nan_to_num(),
        lambda x: x.view(torch.int16),
        lambda x: torch.nextafter(x, -x),
        lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min),
    ],
)
def test_goldens_whose_meaning_depends_on_the_dtype(reference):
    x = torch.tensor([0.1, 0.2, -0.3, 0.1], dtype=torch.float16)
    assert passes(reference, reference, x)
    assert not passes(lambda x: reference(x).roll(1), reference, x)


def test_dropout_outside_training_drops_nothing():
    with compmode.comparison_mode(devices="cpu") as run:
        for _ in range(2):
            torch.native_dropout(torch.ones(40, 40), 0.5, False)
    assert run.ok, run.summary()
