"""Puts a kernel in the place of its golden's ATen op, beneath a run, where a device's kernel would be."""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from .kernel import Trial
from .rules import Grade, grade


def lone_op(trial: Trial):
    """The ATen op that the golden's results come straight from, with at most views before it, or `None`."""
    args = trial.fresh_args()
    with _Recorded() as recorded:
        try:
            results = tree_leaves(trial.kernel.golden(*args))
        except TypeError:  # NumPy has no bfloat16
            return None
    if len(recorded.calls) != 1:
        return None
    [(op, outputs)] = recorded.calls
    is_direct = [id(result) for result in results] == [id(output) for output in outputs[: len(results)]]
    return op if is_direct else None


def graded_as_aten_op(trial: Trial) -> Grade | None:
    """`None` unless the golden is one ATen op."""
    import compmode

    if (op := lone_op(trial)) is None:
        return None
    args = trial.fresh_args()

    def kernel(*op_args, **op_kwargs):
        if op._schema.is_mutable:
            trial.kernel.kernel(*args)
            return op_kwargs.get("out", op_args[0])
        # Outputs that the golden discards, such as a norm's statistics, stay the op's own.
        stock = op(*op_args, **op_kwargs)
        own = iter(tree_leaves(trial.kernel.kernel(*args)))
        return tree_map(lambda output: next(own, output), stock)

    with Replaced(op, kernel), compmode.comparison_mode(devices="cpu", diagnose=0) as run:
        trial.kernel.golden(*args)
    return grade(run)


class _Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, tree_leaves(outputs)))
        return outputs


class Replaced(TorchDispatchMode):
    """The program's calls of `op` run `kernel`. Goldens do not, as they run under no mode."""

    def __init__(self, op, kernel):
        super().__init__()
        self.op, self.kernel = op, kernel

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (self.kernel if func is self.op else func)(*args, **(kwargs or {}))
