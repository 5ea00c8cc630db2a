"""A checked run has the results, the warnings and the method calls of a plain one."""

import gc
import sys
import threading
import warnings
import weakref

import pytest
import torch
from loguru import logger
from torch import nn
from torch.testing._internal.logging_tensor import LoggingTensor, capture_logs
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import compmode
from compmode import sim
from tests.stress.harness import frozen, like_a_plain_run

DEVICES = pytest.mark.parametrize("device", ["cpu", "sim"])


@DEVICES
@pytest.mark.parametrize("options", [{}, {"devices": ()}, {"steps": 9}, {"sample": True}])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.exp(1j * x).real,
        lambda x: (x / 2j).imag,
        lambda x: x.clone().copy_(2.5) * x,
        lambda x: torch.func.jacrev(lambda a: a * 2)(x[0]) * x,
    ],
)
def test_a_number_that_stands_for_a_tensor(function, options, device):
    def program():
        x = torch.tensor([0.1, 0.2, 0.3]).to(device).requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)

    run = like_a_plain_run(program, **{"devices": device, **options})
    assert options or run.ok, run.summary()


def warnings_of(program):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(3):
            program()
    return [(str(each.message), each.filename) for each in seen]


def noisy_golden(x):
    warnings.warn("from the golden", stacklevel=1)
    return -x


@pytest.mark.parametrize(
    ("program", "count"),
    [
        (lambda: torch.add(torch.ones(3), 1, out=torch.ones(2)), 3),
        (lambda: torch.ones(1).var(), 3),
        (lambda: compmode.operation(golden=noisy_golden)(torch.neg)(torch.ones(2)), 0),
        (lambda: torch.compile(nn.ReLU(), backend=compmode.checked_backend("eager"))(torch.ones(2)), 0),
    ],
)
def test_the_warnings_are_those_of_a_plain_run(program, count):
    plain = warnings_of(program)
    with compmode.comparison_mode(devices="cpu") as run:
        assert warnings_of(program) == plain
    assert len(plain) == count
    assert run.ok, run.summary()


def test_torch_function_hears_only_of_the_programs_calls():
    calls, doubled = [], compmode.operation(golden=lambda x: x + x)(lambda x: x * 2)

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs or {})

    class NotingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    def program():
        calls.clear()
        x, weight = torch.ones(3).as_subclass(Noting), torch.ones(3, requires_grad=True)
        torch.cat([doubled(x * weight), x]).exp().as_subclass(torch.Tensor).sum().backward()
        with NotingMode():
            nn.ReLU()(doubled(weight)).view(-1).sum().backward()
        return list(calls)

    assert like_a_plain_run(program, devices="cpu").ok


def test_a_wrapper_subclass_gets_only_the_programs_ops_and_those_inside_are_checked():
    def program():
        x = LoggingTensor(torch.ones(4))
        with capture_logs() as logs:
            (x + x).add_(1)
        return list(logs)

    assert like_a_plain_run(program, devices="cpu").ok


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("given", [lambda: [torch.ones(2)], lambda: [[1.0, 2.0]], lambda: [2, 3]])
def test_the_constructor_of_a_subclass(given):
    like_a_plain_run(lambda: Tagged(*given()).fill_(1), devices="cpu")


@pytest.mark.parametrize("function", [torch.sgn, lambda x: nn.functional.soft_margin_loss(x, x.detach())])
def test_a_golden_is_not_given_the_programs_tangents(function):
    x = torch.randn(5)
    with compmode.comparison_mode(devices="cpu") as run, torch.autograd.forward_ad.dual_level():
        function(torch.autograd.forward_ad.make_dual(x, x + 1))
    assert run.ok, run.summary()


def test_a_strict_export():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)
    plain = torch.export.export(model, (x,), strict=True)
    with compmode.comparison_mode():
        program = torch.export.export(model, (x,), strict=True)
    assert program.graph_module.code == plain.graph_module.code
    assert torch.equal(program.module()(x), model(x))


def test_a_device_kernel_beside_a_composite_one_goes_through_autograd_once():
    def kernel(x, shape, weight, eps):
        scale = (x.cpu().square().mean(-1, keepdim=True) + eps).rsqrt()
        return (x.cpu() * scale * weight.cpu()).to("sim"), scale.to("sim")

    def block(x):
        return torch.ops.aten._fused_rms_norm(x, [8], weight, 1e-5)[0].tanh()

    def saved():
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x.shape) or x, lambda x: x):
            block(x)
        return packed

    x, weight = (torch.randn(shape).to("sim").requires_grad_() for shape in ((4, 8), (8,)))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_rms_norm", kernel, "PrivateUse1")
        assert like_a_plain_run(saved).ok
        with compmode.comparison_mode():
            y = checkpoint(block, x, use_reentrant=False)
        assert frozen(y.grad_fn._saved_result.detach()) == frozen(block(x).detach())


def test_a_composite_view_that_is_called_below_autograd():
    class Unwrapping(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs):
            if "first" in str(func):
                return args[0].a.view_as(args[0].a)
            return super().__torch_dispatch__(func, types, args, kwargs)

    first = torch.library.custom_op(
        "harm::first", lambda x: x, mutates_args=(), schema="(Tensor(a) x) -> Tensor(a)"
    )
    first.register_autograd(lambda ctx, gradient: Unwrapping(gradient, gradient * 0))
    like_a_plain_run(
        lambda: first(Unwrapping(torch.rand(3), torch.rand(3), requires_grad=True)), devices="cpu"
    )


def test_an_ops_own_error_passes_through_and_keeps_no_tensor_alive():
    gc.disable()
    try:
        with compmode.comparison_mode() as run:
            x = torch.ones(2, 3, device="sim")
            alive = weakref.ref(x)
            try:
                x @ x
            except RuntimeError as error:
                assert error.__context__ is None  # noqa: PT017
            del x
            assert alive() is None
    finally:
        gc.enable()
    assert run.ok


def test_a_modules_call_does_no_more_work_for_having_many_siblings():
    def calls_made(children):
        model, count = nn.Sequential(*(nn.Identity() for _ in range(children))), [0]
        with compmode.comparison_mode():
            sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
            try:
                model(None)
                for child in model:
                    child(None)
            finally:
                sys.setprofile(None)
        return count[0]

    assert calls_made(2000) < 12 * calls_made(200)


LIMITED = """
import resource, torch, compmode

torch.set_num_threads(1)
x = torch.rand(9 << 20)  # 36 MB: the C library gives blocks of that size straight back to the system
with compmode.comparison_mode(devices="cpu"):  # the imports come first
    x[:9] * 1.5
taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (taken + (800 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
with compmode.comparison_mode(devices="cpu") as run:
    kept = [x * 1.5 for _ in range(7)]
    assert run.ok, run.summary()
    kept.append(torch.empty(480 << 20, dtype=torch.uint8))  # it fits only once the shadows have gone
assert [gap.op for gap in run.unchecked] == ["aten.empty.memory_format"]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_shadows_give_way_under_a_limit_on_the_address_space(python):
    result = python(LIMITED)
    assert result.returncode == 0, result.stderr


def test_a_log_handler_that_waits_for_a_watched_thread():
    """The thread formats a tensor there, so it needs the run's lock while it has the handler's."""
    handler, has_handler, is_logging = threading.Lock(), threading.Event(), threading.Event()

    def sink(_):
        is_logging.set()
        waits.append(handler.acquire(timeout=20))
        handler.release()

    def log_a_tensor():
        with handler:
            has_handler.set()
            is_logging.wait(20)
            float(x.sum())

    x, waits, number = torch.randn(4, 4).to("sim"), [], logger.add(sink, level="ERROR")
    try:
        with compmode.comparison_mode(diagnose=0), sim.fault("scale", "mm"):
            (thread := threading.Thread(target=log_a_tensor)).start()
            has_handler.wait(20)
            x @ x
            thread.join()
    finally:
        logger.remove(number)
    assert waits == [True]


def gradient_through(op, x):
    weight = torch.ones_like(x, requires_grad=True)
    op(weight).sum().backward()
    return weight.grad


def version_after(op, x):
    op(x)
    return x._version > 0


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@pytest.mark.parametrize("options", [{}, {"steps": 9}, {"exclude": "bodies.*"}])
@pytest.mark.parametrize(
    ("schema", "body", "use"),
    [
        ("(Tensor x) -> Tensor", lambda x: x.sin() * 2, gradient_through),
        ("(Tensor x) -> Tensor", torch.func.grad(lambda x: x.sin().sum()), lambda op, x: op(x)),
        ("(Tensor x) -> Tensor", torch.vmap(torch.exp), lambda op, x: op(x)),
        ("(Tensor(a!) x) -> ()", lambda x: x.mul_(2) is None or None, version_after),
    ],
    ids=["autograd", "grad", "vmap", "version"],
)
def test_a_custom_ops_body_has_what_a_plain_run_gives_it(schema, body, use, options):
    with torch.library._scoped_library("bodies", "FRAGMENT") as library:
        library.define(f"op{schema}")
        library.impl("op", body, "CompositeExplicitAutograd")
        run = like_a_plain_run(lambda: use(torch.ops.bodies.op, torch.ones(3)), devices="cpu", **options)
    assert options or run.ok, run.summary()


def test_a_kernel_that_is_registered_after_the_ops_first_call():
    library = torch.library.Library("late", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * 2, "CompositeImplicitAutograd")
    with compmode.comparison_mode(devices="cpu"), torch.inference_mode():
        first = torch.ops.late.scale(torch.ones(1))
        library.impl("scale", lambda x: x * 3, "CPU")
        second = torch.ops.late.scale(torch.ones(1))
    assert (first.item(), second.item()) == (2, 3)


def test_a_table_of_methods_that_was_made_before_the_run():
    table = {torch.Tensor.data_ptr: 7}

    class Tabled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return table.get(func)

    with compmode.comparison_mode():
        assert torch.ones(1).as_subclass(Tabled).data_ptr() == 7
