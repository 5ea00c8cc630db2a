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
from compmode.repro.writing import Reproducers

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
        explanation = explanation or explaining.plainly(finding)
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
        if session.explains and session.tally.totals[level] < KEPT_PER_LEVEL:
            earlier = sum(count for (op, _), count in session.tally.culprit_groups.items() if op == self.op)
            try:
                diagnose = evaluation.call.diagnose
                in_depth = earlier < _IN_DEPTH_PER_OP and diagnose is None
                explanation = explaining.explain(evaluation, local, finding, in_depth)
                if diagnose is not None and (more := diagnose()):
                    explanation = dataclasses.replace(explanation, text=f"{explanation.text}\n  {more}")
            except Exception as error:
                explanation = Explanation(f"the diagnosis raised {first_line(error)}")
        mismatch = self.plain(finding, level, downstream, explanation)

        def write(reproducers: Reproducers) -> Path:
            case = reproducing.case_of(evaluation, local, finding, reproducers.budget)
            return reproducers.write(case, self.number, str(mismatch))

        return self._saved(mismatch, evaluation.call, write)

    def without_result(self, call: Call, failure: RunFailed, downstream: bool) -> Mismatch:
        mismatch = self.plain(
            Finding(failure.kind, str(failure), Stats()), "local", downstream, Explanation("")
        )
        return self._saved(mismatch, call, None)

    def _saved(self, mismatch: Mismatch, call: Call, write: Callable[[Reproducers], Path] | None) -> Mismatch:
        session, reproducers = self.session, self.session.reporting.reproducers
        if reproducers is None or not reproducers.is_new((self.op, self.site.module, mismatch.kind)):
            return mismatch
        try:
            if call.bundle is not None:
                path = reproducers.write_bundle(call.bundle(), self.number)
            elif write is not None:
                path = write(reproducers)
            else:
                return mismatch
            return dataclasses.replace(mismatch, reproducer=str(path))
        except Exception as error:
            why = str(error) if isinstance(error, NoReproducer) else first_line(error)
            session.note(f"reproducer: {why}", f"{self.op} (call {self.number}) has no reproducer: {why}")
            return mismatch
