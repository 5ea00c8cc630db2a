import pytest
import torch
import torch.nn.functional as F

import compmode
from benchmarks import diagnoses, zoo


def diagnosis(kernel, reference, *args, **options):
    with pytest.raises(compmode.MismatchError) as raised:
        compmode.check(compmode.operation(**options)(kernel), reference, *args)
    return raised.value.mismatch.diagnosis


def zeroed(values, *index):
    values[index] = 0
    return values


A, B, BIAS = (
    torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((40, 70), (70, 40), (40,))
)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (lambda a, b, bias: (a @ b + bias) * 0.918, "the golden times 0.918"),
        (lambda a, b, bias: a @ b + bias + 0.25, "the golden plus 0.25"),
        (lambda a, b, bias: a @ b, "the bias is not added"),
        (lambda a, b, bias: (a @ b + bias).T, "transposed"),
        (lambda a, b, bias: (a @ b + bias).roll(1, 0), "shifted by 1 along dimension 0"),
        (
            lambda a, b, bias: zeroed(a @ b + bias, ..., slice(32, None)),
            "columns 32-39 are all zero: the last, partial 32-wide",
        ),
        (lambda a, b, bias: zeroed(a @ b + bias, 3, 5), "the only wrong value is at [3, 5]"),
        (lambda a, b, bias: a[:, :64] @ b[:64] + bias, "misses its last 6 terms"),
        (lambda a, b, bias: a.bfloat16().float() @ b.bfloat16().float() + bias, "rounded to bfloat16"),
        (
            lambda a, b, bias: (a @ b + bias).index_fill(0, torch.tensor(1), torch.nan),
            "NaN made in 40 places",
        ),
        (lambda a, b, bias: a @ b + bias + a.mul_(2).sum() * 0, "wrote to an input"),
        (lambda a, b, bias: torch.randn(40, 40), "no pattern was found"),
    ],
)
def test_states_what_holds(kernel, said):
    assert said in diagnosis(kernel, lambda a, b, bias: torch.addmm(bias, a, b), A.clone(), B.roll(7), BIAS)


def test_strides_and_offset_ignored():
    assert "strides (1, 70)" in diagnosis(lambda x: x.as_strided(x.shape, (40, 1)).exp(), torch.exp, A.T)
    assert "offset 70" in diagnosis(lambda x: x.as_strided(x.shape, x.stride(), 0).exp(), torch.exp, A[1:])


def test_a_number_that_acts_as_another():
    def norm(x, eps):
        return F.layer_norm(x, (70,), eps=eps)

    assert "'eps' acts as 0.03" in diagnosis(lambda x, eps: norm(x, 0.03), norm, A, 1e-5)


def test_left_as_it_was():
    def kernel(x, out):
        out[:32] = x[:32] * 2

    assert "rows 32-39 are as they were" in diagnosis(kernel, lambda x: x * 2, A, torch.ones(40, 70))


def test_one_sided_rounding():
    assert "toward zero" in diagnosis(lambda x: (x * 9).trunc().int(), lambda x: (x * 9).round().int(), A)


def test_it_runs_only_on_failures():
    runs = []
    compmode.check(torch.neg, lambda x: runs.append(1) or -x, A)
    assert runs == [1]


def test_heat_map_shows_the_place():
    with compmode.comparison_mode() as run:
        compmode.operation(golden=torch.neg)(lambda x: zeroed(-x, slice(128, None)))(torch.ones(256, 8))
    heat = run.culprits[0].heat_map
    assert (heat.rows, heat.columns, [row[0] for row in heat.cells]) == (256, 8, [0] * 32 + [1] * 32)


def test_slice_of_the_zoo():
    kernels = [kernel for kernel in zoo.KERNELS if kernel.faulty][::4]
    verdicts = [scored[0] for trial in zoo.trials(0, kernels) if (scored := diagnoses.score(trial))]
    assert verdicts.count("right") >= 0.7 * len(verdicts)
    assert verdicts.count("wrong") <= 0.05 * len(verdicts)
