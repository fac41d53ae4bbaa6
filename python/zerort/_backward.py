"""Runs autograd, and plays the tapes backwards beside it: where a unit was left, it is gathered."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import torch

from ._core import CommunicationError, InputError
from ._intake import Intake
from ._tape import Graph, Visit
from ._weights import Weight

if TYPE_CHECKING:
    from ._attachment import Attachment, OpenScope


@dataclass(eq=False)
class _Replay:
    owner: Attachment
    visit: Visit
    #: Closing a backward scope ends the unit's gradients, so only its earliest visit gets one.
    ends_gradients: bool = False
    scope: OpenScope | None = None


@dataclass
class _Move:
    #: It is made before any older node runs.
    node: int
    tick: int
    opens: bool
    replay: _Replay


class BackwardPass:
    """Every rank makes the same moves in the same order, whether or not its graph runs through."""

    current: ClassVar[BackwardPass | None] = None

    def __init__(
        self, graph: Graph, takers: Sequence[Attachment], everyone: Iterable[Attachment]
    ) -> None:
        self._graph = graph
        self._task = -1
        self._intakes: dict[Attachment, Intake] = {}
        self._moves: list[_Move] = []  # The next is the last.
        for taker in takers:
            visits = taker.tape.select(graph, all_waiting=True)
            self._intakes[taker] = Intake(taker, graph, visits)
            self._add_moves(taker, visits)
        for other in everyone:
            if other not in self._intakes:
                self._add_moves(other, other.tape.select(graph, all_waiting=False))
        self._moves.sort(key=lambda move: (move.node, move.tick))
        self._first = self._intakes[takers[0]]
        self._others_moves = sum(map(self._gathers_for_another, self._moves))

    def _add_moves(self, owner: Attachment, visits: list[Visit]) -> None:
        seen = set()
        for visit in sorted(visits, key=lambda visit: visit.entered):
            replay = _Replay(owner, visit, owner in self._intakes and visit.unit not in seen)
            seen.add(visit.unit)
            self._moves.append(_Move(visit.first_node(self._graph), visit.entered, False, replay))
            self._moves.append(_Move(visit.end, visit.left, True, replay))

    def _gathers_for_another(self, move: _Move) -> bool:
        return move.replay.owner.stage == 3 and move.replay.owner is not self._first.taker

    def run(self, root: torch.Tensor | None, scale: float, retain_graph: bool) -> None:
        """Collective. `root` is the loss times `scale`."""
        BackwardPass.current = self
        try:
            try:
                self._differentiate(root, scale, retain_graph)
            except CommunicationError:
                raise  # No peer is left to keep in step with.
            except Exception as error:
                for intake in self._intakes.values():
                    intake.factor = None
                self._finish()
                for taker in self._intakes:
                    taker.engine.fail_step(f"the backward pass failed: {error}")
                raise
            self._finish()
        finally:
            BackwardPass.current = None

    def _differentiate(self, root: torch.Tensor | None, scale: float, retain_graph: bool) -> None:
        for taker, intake in self._intakes.items():
            taker.check_module()
            if root is not None and taker.engine.micro_batch() is not None:
                intake.factor = taker.engine.loss_scale() / scale
        if root is None:
            return
        graph = self._graph
        stops = {graph.before(move.node) for move in self._moves} | {max(graph.nodes)}
        hooks = [
            graph.nodes[node].register_prehook(partial(self._before_node, node))
            for node in stops
            if node is not None
        ]
        try:
            # A GPU's own autograd thread would run the nodes in another order.
            with torch.autograd.set_multithreading_enabled(False):
                root.backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call]
        finally:
            for hook in hooks:
                hook.remove()

    def _before_node(self, node: int, _gradients: object) -> None:
        if self._task < 0:
            self._task = torch._C._current_graph_task_id()
        self.advance_to(node)

    def advance_to(self, node: int) -> None:
        """Collective. Makes the moves that come before this node runs."""
        first = self._first
        while True:
            due = bool(self._moves) and self._moves[-1].node > node
            # Stage 3 begins as late as it can, when it knows which gradients the head has given.
            if not first.begun and self._others_moves == 0 and (due or first.taker.stage < 3):
                first.begin()
            if not due:
                return
            self._make(self._moves.pop())

    def _make(self, move: _Move) -> None:
        self._others_moves -= self._gathers_for_another(move)
        replay = move.replay
        if move.opens:
            if replay.owner.stage == 3:
                replay.scope = replay.owner.open(replay.visit.unit, replay.ends_gradients)
            return
        if intake := self._intakes.get(replay.owner):
            intake.passed(replay.visit)
        if replay.scope:
            replay.scope.close()

    def accumulated(self, weight: Weight) -> None:
        intake = self._intakes.get(weight.owner)
        if intake is None or weight.frozen:
            weight.parameter.grad = None
        else:
            intake.accumulated(weight, nested=torch._C._current_graph_task_id() != self._task)

    def _finish(self) -> None:
        self.advance_to(-1)
        for intake in self._intakes.values():
            intake.end()


def run_backward(
    loss: torch.Tensor | None,
    takers: Sequence[Attachment],
    everyone: Collection[Attachment],
    retain_graph: bool = False,
) -> None:
    """Collective."""
    if BackwardPass.current:
        raise InputError("backward() was called within another backward pass")
    if not takers or len(set(takers)) < len(takers):
        raise InputError("backward() needs a list of trainers with each of them once")
    if loss is not None and loss.numel() != 1:
        raise InputError(f"the loss has the shape {list(loss.shape)}; it must be one number")
    if loss is not None and not loss.requires_grad:
        raise InputError("the loss does not require a gradient; was it computed under no_grad()?")
    others = (each for each in everyone if each.stage == 3 and each not in takers)
    if loss is None and any(other.tape.is_waiting() for other in others):
        raise InputError(
            "backward(None) cannot tell whether the other ranks' losses pass through another "
            "stage-3 module, which all ranks must then gather; give the loss times 0 in its place"
        )

    # The smallest, so that no engine's gradients overflow for another's sake.
    scale = min(taker.engine.loss_scale() for taker in takers)
    with torch.enable_grad():
        root = None if loss is None else loss.float() * scale
    for taker in takers:
        taker.ran_backward = True
        if loss is not None and taker.engine.monitoring():
            taker.engine.record_loss(loss.item())
    BackwardPass(Graph(root), takers, everyone).run(root, scale, retain_graph)
