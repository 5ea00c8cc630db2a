"""Whether a fault shows on a trial's inputs. The package's docstring states the rule."""

import torch

from .kernel import Trial

STEPS = 8
MOVES = 3
NUDGES = 4


def fault_shows(trial: Trial) -> bool:
    kernel = trial.kernel
    faulty = _aftermath(trial, kernel.kernel, trial.fresh_args())
    healthy = _aftermath(trial, kernel.twin, trial.fresh_args())
    if [(t.shape, t.dtype) for t in faulty] != [(t.shape, t.dtype) for t in healthy]:
        return True
    if kernel.exact:
        return not all(map(_same, faulty, healthy))
    generator = torch.Generator().manual_seed(trial.seed)
    nudged = [_aftermath(trial, kernel.twin, _nudged_args(trial, generator)) for _ in range(NUDGES)]
    return any(map(_differs, faulty, healthy, zip(*nudged, strict=True)))


def _aftermath(trial, function, args):
    return trial.results(function, args) + [arg for arg in args if isinstance(arg, torch.Tensor)]


def _same(a, b):
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _nudged_args(trial, generator):
    args = trial.fresh_args()
    for arg in args:
        if isinstance(arg, torch.Tensor) and arg.is_floating_point():
            up = torch.rand(arg.shape, generator=generator) < 0.5
            neighbour = torch.nextafter(arg, torch.where(up, torch.inf, -torch.inf).to(arg.dtype))
            arg.copy_(torch.where(arg.isfinite() & neighbour.isfinite(), neighbour, arg))
    return args


def _differs(faulty, healthy, nudged):
    if not healthy.is_floating_point() or healthy.element_size() == 1:
        apart = (_ordinal(faulty) - _ordinal(healthy)).abs()
        return bool((apart > 2).any() or (apart > 0).double().mean() > 0.25)
    if not _same(faulty.where(~faulty.isfinite(), 0), healthy.where(~healthy.isfinite(), 0)):
        return True
    info = torch.finfo(healthy.dtype)
    wide = healthy.double()
    step = (info.eps * _size(wide)).clamp(min=info.tiny)
    move = _size((torch.stack(nudged).double() - wide).square().mean(0).sqrt())
    return bool(((faulty.double() - wide).abs() > torch.maximum(STEPS * step, MOVES * move)).any())


def _size(x):
    x = torch.atleast_1d(x).abs().nan_to_num(0.0, 0.0)
    return torch.maximum(x, x.square().mean(-1, keepdim=True).sqrt())


def _ordinal(codes):
    """Number the codes so that neighbours differ by one."""
    if not codes.is_floating_point():
        return codes.long()
    bits = codes.view(torch.uint8).long()
    return torch.where(bits < 128, bits, 128 - bits)
