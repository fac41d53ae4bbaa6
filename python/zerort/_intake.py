"""Gives one engine the gradients of one backward pass, each as soon as it is whole."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ._core import InputError
from ._interop import array
from ._tape import Graph, Visit
from ._weights import Weight

if TYPE_CHECKING:
    from ._attachment import Attachment

_WHEN_THE_PASS_ENDS = 2**63 - 1


class Intake:
    """A reduction may wait for peers, and only its own engine orders it among the gathers. So none
    starts between scopes until begin(), which comes when no other engine has anything left to do.
    """

    def __init__(self, taker: Attachment, graph: Graph, visits: list[Visit]) -> None:
        self.taker = taker
        self.begun = False
        #: What gradients are multiplied by, to have this engine's loss scale. None drops them.
        self.factor: float | None = None
        self._whole: list[Weight] = []

        calls = Counter(visit.unit for visit in visits)
        checkpointed = any(visit.in_function for visit in visits)
        checkpointed |= any("Checkpoint" in name for name in graph.functions)
        #: For each gradient not yet whole, how many sources may still add to it.
        self._sources: dict[Weight, int] = {}
        #: A nested backward pass may add to these, until their units' visits are over.
        self._rerun: set[Weight] = set()
        for weight in reversed(taker.trainable()):
            sources = int(weight.parameter in graph.leaves)
            # Any Function may hide a use of a weight that the graph lacks. For one that the graph
            # has, only checkpointing is taken to add more.
            may_be_rerun = checkpointed if sources else bool(graph.functions)
            if may_be_rerun:
                self._rerun.add(weight)
                # A unit with no visit is never over, so its gradients wait for the end.
                sources += sum(calls[unit] or 1 for unit in weight.units)
            if sources:
                self._sources[weight] = sources
            else:
                self._whole.append(weight)

    def accumulated(self, weight: Weight, nested: bool) -> None:
        """Autograd has added to the weight's `grad`."""
        if self.factor is None:
            weight.parameter.grad = None
        elif weight not in self._sources:
            raise InputError(
                f"'{weight.name}' got a gradient from a nested backward pass after its own was "
                "complete; checkpoint whole units, or use use_reentrant=False"
            )
        elif not nested:
            self._count_off(weight)
            self.give()

    def passed(self, visit: Visit) -> None:
        """All of the visit's nodes have run."""
        for weight in reversed(visit.unit.weights):
            if weight in self._rerun:
                self._count_off(weight)
        self.give()

    def begin(self) -> None:
        """Collective."""
        self.begun = True
        self.give()
        engine = self.taker.engine
        for weight in self.taker.standing:
            late = weight in self._sources
            engine.expect_gradient(weight.handle, _WHEN_THE_PASS_ENDS if late else 0)
        engine.begin_backward()

    def end(self) -> None:
        """Collective."""
        if not self.begun:
            self.begin()
        self._whole += self._sources
        self._sources.clear()
        self.give()
        self.taker.engine.end_backward()

    def give(self) -> None:
        # Stage 2 reduces a gradient when it is given. Stage 3 waits for begin_backward() by itself.
        if self.taker.stage == 2 and not self.begun:
            return
        engine = self.taker.engine
        while self._whole:
            weight = self._whole.pop(0)
            gradient, weight.parameter.grad = weight.parameter.grad, None
            if gradient is None or self.factor is None:
                engine.gradient_unused(weight.handle)
                continue
            gradient = gradient.to_dense().contiguous()
            if self.factor != 1:
                gradient = gradient * self.factor
            engine.gradient_ready(weight.handle, array(gradient), self.taker.stream())

    def _count_off(self, weight: Weight) -> None:
        self._sources[weight] -= 1
        if self._sources[weight] == 0:
            del self._sources[weight]
            self._whole.append(weight)
