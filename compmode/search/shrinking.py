"""Makes a failing set smaller. Each step ends on a set that was run and gave the same answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compmode.search.ledger import PASS, Ledger

_NEARBY = (0, 1, 2, 4, 8)


def _least(fails: Callable[[int], bool], low: int, high: int, first_tries: Sequence[int] = ()) -> int:
    """A size in (low, high] that fails while the one below does not. `high` is known to fail."""
    while high - low > 1:
        size = next((size for size in first_tries if low < size < high), (low + high) // 2)
        low, high = (low, size) if fails(size) else (size, high)
    return high


def shortest_prefix(ledger: Ledger, nodes: Sequence[str]) -> list[str]:
    answer = ledger.ask(nodes)
    passed = _least(lambda size: not ledger.was_within_a_pass(nodes[:size]), 0, len(nodes)) - 1
    # Where faults lie thick, as when a backend fails on everything, the next node is the best guess.
    thick = len(ledger.groups) > max(2, passed)
    tries = [passed + 1] if thick else []
    return list(nodes[: _least(lambda size: ledger.ask(nodes[:size]) == answer, passed, len(nodes), tries)])


def narrow(ledger: Ledger, nodes: Sequence[str]) -> None:
    """Records a smallest group within `nodes` that fails as they do."""
    if _is_steady(ledger, nodes):
        group = _without_bystanders(ledger, _around_last(ledger, shortest_prefix(ledger, nodes)))
        minimal = all(ledger.ask(set(group) - {node}) == PASS for node in group)
        ledger.repeats(group)
        ledger.record(group, minimal)


def narrow_to_block(ledger: Ledger, nodes: Sequence[str]) -> list[str]:
    """Records a run of consecutive `nodes` that fails as they do and can spare neither end."""
    block, answer = list(nodes), ledger.ask(nodes)
    if not _is_steady(ledger, nodes):
        return block
    while True:
        block = _shortest_suffix(ledger, shortest_prefix(ledger, block))
        if ledger.ask(block[:-1]) != answer:
            break
        block.pop()
    minimal = ledger.ask(block[:-1]) == PASS and ledger.ask(block[1:]) == PASS
    ledger.repeats(block)
    ledger.record(block, minimal)
    return block


def _is_steady(ledger: Ledger, nodes: Sequence[str]) -> bool:
    """Shrinking a failure that does not repeat would blame whatever was tried when it struck again."""
    if (ledger.groups and not ledger.flaky_nodes()) or ledger.repeats(nodes, reruns=1):
        return True
    ledger.record(nodes, minimal=False)
    return False


def _shortest_suffix(ledger: Ledger, nodes: list[str]) -> list[str]:
    answer = ledger.ask(nodes)
    return nodes[-_least(lambda size: ledger.ask(nodes[-size:]) == answer, 0, len(nodes), _NEARBY) :]


def _around_last(ledger: Ledger, nodes: list[str]) -> list[str]:
    """The last node, which the failure needs, and as few of those nearest to it as will do."""
    answer, last = ledger.ask(nodes), nodes[-1]
    others = ledger.graph.nearest_first(last, nodes[:-1])
    count = _least(lambda size: ledger.ask([last, *others[:size]]) == answer, -1, len(others), _NEARBY)
    return [last, *others[:count]]


def _without_bystanders(ledger: Ledger, nodes: list[str]) -> list[str]:
    """Given nodes whose first and last are likely needed, and the others the likelier the earlier."""
    answer = ledger.ask(nodes)
    needed, doubtful = [nodes[0], *nodes[1:][-1:]], nodes[1:-1]

    def fails(size: int) -> bool:
        return ledger.ask(needed + doubtful[:size]) == answer

    while doubtful:
        count = _least(fails, -1, len(doubtful), (len(doubtful) - 1, 0))
        needed, doubtful = needed + doubtful[:count][-1:], doubtful[:count][:-1]
    # A node may have seemed needed only because it showed an error that others hid.
    while (spare := next((n for n in needed if ledger.ask(set(needed) - {n}) == answer), None)) is not None:
        needed.remove(spare)
    return needed
