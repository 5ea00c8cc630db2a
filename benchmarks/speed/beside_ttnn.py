"""The same op under TT-NN's own comparison mode and under compmode, in one process."""

import json
import os
import tempfile


def chained_add():
    folder = tempfile.TemporaryDirectory()
    switches = {"enable_fast_runtime_mode": False, "root_report_path": folder.name}
    os.environ["TTNN_CONFIG_OVERRIDES"] = json.dumps(switches)
    import torch
    import ttnn
    from loguru import logger

    import compmode
    from benchmarks.speed.measures import passing, seconds, side_by_side

    del os.environ["TTNN_CONFIG_OVERRIDES"]
    logger.remove()  # its debug lines are not part of comparing

    def add(a, b):
        return a + b

    theirs = ttnn.register_python_operation(name="ttnn.benchmark_add", golden_function=add)(add)
    ours = compmode.operation(golden=add)(add)

    def per_call(op, size, calls):
        x, y = torch.randn(2, size, size).bfloat16().unbind()
        x, y = op(op(x.clone(), y), y), y.clone()

        def chain():
            total = x
            for _ in range(calls):
                total = op(total, y)

        return seconds(chain) / calls

    def under_ttnn(size, calls):
        goldens = ttnn.decorators.TENSOR_ID_TO_GLOBAL_LEVEL_GOLDEN_TENSOR
        # Its global level runs only with a report's name.
        with ttnn.manage_config("enable_comparison_mode", True), ttnn.manage_config("report_name", "speed"):
            found = per_call(theirs, size, calls)
        if len(goldens) < calls:
            raise RuntimeError("TT-NN's global level did not run")
        goldens.clear()
        return found

    def under_compmode(size, calls):
        with passing():
            return per_call(ours, size, calls)

    for size, calls, target, then in ((32, 100, 4, 10), (2048, 8, 10, 15)):
        found = side_by_side(
            15 if size == 32 else 5,
            ttnn=lambda size=size, calls=calls: under_ttnn(size, calls),
            ours=lambda size=size, calls=calls: under_compmode(size, calls),
        )
        ratio = found["ttnn"] / found["ours"]
        times = f"{found['ours'] * 1e3:.3g} ms against {found['ttnn'] * 1e3:.3g} ms"
        case = f"chained bfloat16 add, {size}x{size}, beside TT-NN's mode"
        yield case, f"{ratio:.1f}x its speed ({times})", f"{target}x; then {then}x", ratio >= target
