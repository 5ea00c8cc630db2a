"""Makes the record of a failure, with its diagnosis and its reproducer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from traceback import StackSummary
from typing import TYPE_CHECKING

from compmode import ranks
from compmode.engine import explaining, location, reproducing
from compmode.engine.call import Call, RunFailed
from compmode.engine.evaluation import Evaluation
from compmode.engine.explaining import Explanation
from compmode.engine.local_level import Local
from compmode.engine.location import Site
from compmode.engine.values import first_line
from compmode.judge.case import Finding
from compmode.records import Mismatch, Stats
from compmode.reports.tally import KEPT_PER_LEVEL
from compmode.repro.case import NoReproducer
from compmode.repro.writing import Reproducers, file_name

if TYPE_CHECKING:
    from compmode.engine.session import Session

# Hypotheses that rerun the golden are tried for each op's first failures only.
_IN_DEPTH_PER_OP = 5


@dataclasses.dataclass(frozen=True)
class Failures:
    session: Session
    op: str
    site: Site
    number: int

    def plain(
        self, finding: Finding, level: str, downstream: bool, explanation: Explanation | None = None
    ) -> Mismatch:
        if explanation is None:
            is_on = self.session.options.diagnose
            explanation = explaining.plainly(finding) if is_on else explaining.plainly(finding, "")
        forward = self.site.forward_frames
        return Mismatch(
            op=self.op,
            level=level,
            kind=finding.kind,
            module=self.site.module,
            step=self.session.location.step,
            call=self.number,
            downstream=downstream,
            detail=finding.detail,
            diagnosis=explanation.text,
            stats=finding.stats,
            stack=StackSummary() if self.site.in_graph else self.session.location.stack(),
            forward_stack=None if forward is None else location.summarised(forward),
            causes=explanation.causes,
            heat_map=explanation.heat_map,
            rank=ranks.current(),
        )

    def examined(
        self, evaluation: Evaluation, local: Local, finding: Finding, level: str, downstream: bool
    ) -> Mismatch:
        """Whatever goes wrong in explaining or saving a failure, it is still recorded."""
        session, explanation = self.session, None
        seconds = session.options.diagnose
        if seconds and session.explains and session.tally.totals[level] < KEPT_PER_LEVEL:
            earlier = sum(count for (op, _), count in session.tally.culprit_groups.items() if op == self.op)
            try:
                diagnose = evaluation.call.diagnose
                in_depth = earlier < _IN_DEPTH_PER_OP and diagnose is None
                explanation = explaining.explain(evaluation, local, finding, seconds, in_depth)
                if diagnose is not None and (more := diagnose()):
                    explanation = dataclasses.replace(explanation, text=f"{explanation.text}\n  {more}")
            except Exception as error:
                explanation = Explanation(f"the diagnosis raised {first_line(error)}")
        mismatch = self.plain(finding, level, downstream, explanation)

        def write(reproducers: Reproducers, name: str) -> Path:
            case = reproducing.case_of(evaluation, local, finding, reproducers.budget)
            return reproducers.write(case, name, str(mismatch))

        return self._saved(mismatch, finding, evaluation.call, write)

    def without_result(self, call: Call, failure: RunFailed, downstream: bool) -> Mismatch:
        finding = Finding(failure.kind, str(failure), Stats())
        return self._saved(self.plain(finding, "local", downstream, Explanation("")), finding, call, None)

    def _saved(
        self,
        mismatch: Mismatch,
        finding: Finding,
        call: Call,
        write: Callable[[Reproducers, str], Path] | None,
    ) -> Mismatch:
        session, reproducers = self.session, self.session.reporting.reproducers
        if reproducers is None or not reproducers.is_new((self.op, self.site.module, mismatch.kind)):
            return mismatch
        name = file_name(self.op, _failed_test(finding), self.number)
        try:
            if call.bundle is not None:
                path = reproducers.write_bundle(call.bundle(), name)
            elif write is not None:
                path = write(reproducers, name)
            else:
                return mismatch
            return dataclasses.replace(mismatch, reproducer=str(path))
        except Exception as error:
            why = str(error) if isinstance(error, NoReproducer) else first_line(error)
            session.note(f"reproducer: {why}", f"{self.op} (call {self.number}) has no reproducer: {why}")
            return mismatch


def _failed_test(finding: Finding) -> str:
    if finding.cause or finding.kind != "value":
        return finding.cause or finding.kind
    if finding.bad is None:
        return "checker"
    return "worst_element" if finding.test == "worst" else finding.test
