"""The third level of `verify`: the original and an output, run over the same text."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ggufkit.check.by_engine import ByEngine
from ggufkit.check.by_runner import ByRunner
from ggufkit.check.changes import Changes
from ggufkit.check.engine import Engine
from ggufkit.check.findings import Check, Policy
from ggufkit.check.forecast import default_max_kld
from ggufkit.check.passage import Passage
from ggufkit.check.scores import Divergence
from ggufkit.container.kinds import KINDS, kind_of
from ggufkit.container.model import Model
from ggufkit.errors import Finding, ModelError, UsageError
from ggufkit.job import Job

log = logging.getLogger(__name__)


class Judge(Protocol):
    name: str

    def run_original(self) -> None: ...
    def measure(self, output: Model) -> Divergence: ...
    def close(self) -> None: ...


class Behaviour:
    """It refuses a bad text at once, and runs the original when the first output needs it."""

    def __init__(
        self,
        original: Model,
        passage: Passage,
        engine: Engine | None,
        max_kld: float | None,
        policy: Policy,
        job: Job,
    ) -> None:
        self._original, self._max_kld, self._policy = original, max_kld, policy
        self._text = passage.name
        self._judge: Judge | None = None
        self._ready, self._obstacle, self._kind = False, "", kind_of(original)
        self._candidates: list[Callable[[], Judge]] = [lambda: ByRunner(original, passage, job)]
        self._engine = engine
        if engine and self._kind == "model":
            engine.program("perplexity")
            text = passage.corpus, passage.tokens, passage.context
            self._candidates.append(lambda: ByEngine(engine, original, *text))
        self._appoint()

    def close(self) -> None:
        if self._judge:
            self._judge.close()

    def _appoint(self) -> None:
        """The next judge that takes the original on, if there is one."""
        self.close()
        self._judge = None
        while self._candidates and not self._judge:
            try:
                self._judge = self._candidates.pop(0)()
            except (UsageError, ModelError) as error:
                self._obstacle = str(error)

    def _ready_judge(self) -> Judge | None:
        while self._judge and not self._ready:
            try:
                self._judge.run_original()
            except (UsageError, ModelError) as error:
                self._obstacle = str(error)
                self._appoint()
                continue
            self._ready = True
            if self._candidates:
                log.info("the reference runner can run this model, so --engine is not needed")
        return self._judge

    def check(self, output: Model, changes: Changes) -> Check:
        if not (judge := self._ready_judge()):
            return self._unchecked(changes)
        try:
            run = judge.measure(output)
        except (UsageError, ModelError, OSError) as error:
            found = [Finding("behaviour.run", str(error))]
            return self._policy.check("behaviour", "it cannot be run", found)
        m, limit, found = run.measures, None, []
        if changes.exact and not run.identical:
            message = f"an exact output computes other values, {_where(m)}"
            found.append(Finding("behaviour.differs", message))
        elif not changes.exact:
            limit = self._max_kld
            limit = default_max_kld(self._original, changes.types) if limit is None else limit
            if not (run.identical or m["mean_kld"] <= limit):
                message = (
                    f"the mean KL divergence {m['mean_kld']:.4f} is over --max-kld {limit:.4g}"
                )
                found.append(Finding("behaviour.kld", message))
        about = {"max_kld": limit, "text": self._text, "judge": judge.name}
        return self._policy.check("behaviour", _summary(run, judge), found, **m, **about)

    def _unchecked(self, changes: Changes) -> Check:
        if self._kind != "model":  # it is the original's kind, and no option could measure it
            summary = f"not checked: {KINDS[self._kind]} predicts no text by itself"
            return Check("behaviour", "skipped", summary)
        summary, ways = f"not checked: {self._obstacle}", "To accept that, add --skip behaviour"
        if not self._engine:
            summary += ". With --engine DIR, your own llama.cpp measures it"
            ways = "Add --engine DIR, or to accept that, --skip behaviour"
        if changes.exact:
            return Check("behaviour", "skipped", summary)
        message = f"a lossy output's behaviour was not checked. {ways}"
        check = self._policy.check("behaviour", summary, [Finding("behaviour.unchecked", message)])
        return check if check.findings else Check("behaviour", "skipped", summary)


def _where(m: Mapping[str, Any]) -> str:
    layer = m["first_diverging_layer"]
    return "at the output" if layer is None else f"from layer {layer}"


def _summary(run: Divergence, judge: Judge) -> str:
    m = run.measures
    if isinstance(judge, ByRunner) and run.identical:
        return f"identical logits on {m['tokens']:,} tokens; perplexity {m['perplexity']:.2f}"
    how = f"diverges {_where(m)}" if isinstance(judge, ByRunner) else f"by {judge.name}"
    return (
        f"KLD mean {m['mean_kld']:.4f}, p99 {m['p99_kld']:.4f}; top-1 {m['top1_agreement']:.1%}; "
        f"perplexity x{m['perplexity_ratio']:.4f}; {how}; {m['tokens']:,} tokens"
    )
