"""Faults found and backend runs, beside torch.fx.passes.net_min_base: python -m benchmarks.minimizer

Both get the same fx graphs and the same backend, which scales a node by 1.05 if the graph that it is given
holds all of that node's planted group. PyTorch's minimizer compares with allclose(rtol=1e-4).
"""

import argparse
import contextlib
import copy
import io
import random

import torch
from torch import fx
from torch.fx.passes import net_min_base

import compmode

# The offsets of each planted group's nodes. A node at a multiple of 8 also feeds the seventh after it.
CASES = {
    "none": [],
    "one node": [(0,)],
    "two nodes": [(0,), (0,)],
    "three nodes": [(0,), (0,), (0,)],
    "a node, a fused pair, a pair 7 apart": [(0,), (0, 1), (0, 7)],
}
PEER_METHODS = ("binary", "binary, find_all", "block", "sequential, find_all")


def build(size):
    """Errors neither grow nor fade along it, so that each tool can see each fault from the end."""
    graph = fx.Graph()
    nodes = [graph.placeholder("x")]
    for place in range(size):
        last = nodes[-1]
        steps = [(torch.mul, (last, 1.01)), (torch.roll, (last, 1)), (torch.div, (last, 1.01))]
        target, args = (torch.lerp, (last, nodes[-7], 0.25)) if place % 8 == 7 else steps[place % 3]
        nodes.append(graph.create_node("call_function", target, args, name=f"n{place}"))
    graph.output(nodes[-1])
    return fx.GraphModule(torch.nn.Module(), graph)


class Backend:
    def __init__(self, groups):
        self.groups, self.runs = groups, 0

    def __call__(self, module, examples):
        self.runs += 1
        nodes = {node.name: node for node in module.graph.nodes if node.op == "call_function"}
        for node in [nodes[group[-1]] for group in self.groups if set(group) <= nodes.keys()]:
            with module.graph.inserting_after(node):
                scaled = module.graph.call_function(torch.mul, (node, 1.05))
            node.replace_all_uses_with(scaled)
            scaled.update_arg(0, node)
        module.recompile()
        return module


class Peer(net_min_base._MinimizerBase):
    def __init__(self, module, x, backend, method):
        method, _, find_all = method.partition(", ")
        settings = net_min_base._MinimizerSettingBase(traverse_method=method, find_all=bool(find_all))
        super().__init__(module, [x], self.compare, settings)
        self.backend = backend

    @staticmethod
    def compare(first, second, names):
        pairs = zip(*(x if isinstance(x, tuple) else [x] for x in (first, second)), strict=True)
        return 0.0, all(torch.allclose(a, b, rtol=1e-4) for a, b in pairs)

    def run_a(self, module, inputs, report_idx=-1):
        return module(*inputs)

    def run_b(self, module, inputs, report_idx=-1):
        return self.backend(copy.deepcopy(module), inputs)(*inputs)


def by_compmode(size, x, groups):
    """How many of the groups were found exactly, how many other nodes were blamed, and the runs."""
    backend = Backend(groups)
    found = compmode.minimize(build(size), [x], backend)
    assert found.runs == backend.runs
    blamed = {node for group in found.groups for node in group}
    return sum(group in found.groups for group in groups), len(blamed.difference(*groups)), backend.runs


def by_peer(size, x, groups, method):
    """It gives one set of nodes, so a group counts as found if that holds all of it."""
    backend = Backend(groups)
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            blamed = {node.name for node in Peer(build(size), x, backend, method).minimize()}
        except net_min_base.FxNetMinimizerBadModuleError:
            blamed = set()
    return sum(set(group) <= blamed for group in groups), len(blamed.difference(*groups)), backend.runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=256)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("Each cell: faults found of those planted, in all seeds; innocent nodes blamed; most runs.\n")
    print(
        f"| faults | compmode | {' | '.join(f'PyTorch {name}' for name in PEER_METHODS)} |\n"
        + "|---" * 6
        + "|"
    )
    for case, shapes in CASES.items():
        trials = []
        for seed in range(options.seeds):
            starts = random.Random(seed).sample(range(0, options.nodes - 7, 8), len(shapes))
            shifts = [
                0 if len(shape) > 1 else random.Random(start).randrange(8)
                for start, shape in zip(starts, shapes, strict=True)
            ]
            groups = [
                [f"n{start + shift + offset}" for offset in shape]
                for start, shift, shape in zip(starts, shifts, shapes, strict=True)
            ]
            given = (
                options.nodes,
                torch.rand(16, 16, generator=torch.Generator().manual_seed(seed)) + 1,
                groups,
            )
            trials.append([by_compmode(*given), *(by_peer(*given, method) for method in PEER_METHODS)])
        cells = []
        for results in zip(*trials, strict=True):
            found, innocent, runs = zip(*results, strict=True)
            cells.append(f"{sum(found)} of {len(shapes) * options.seeds}; {sum(innocent)}; {max(runs)}")
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
