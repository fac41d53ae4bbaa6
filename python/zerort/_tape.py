"""Where, among autograd's numbered nodes, a module has called its units."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ._weights import Unit

#: Nothing says when a graph is gone, so this many forward passes are kept for those that remain.
_PASSES_KEPT = 1024
_ticks = count()


def next_node_number() -> int:
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


class Graph:
    """What a loss depends on. On one thread, autograd runs the nodes from the newest down."""

    def __init__(self, loss: torch.Tensor | None) -> None:
        self.nodes: dict[int, Any] = {}
        self.leaves: set[torch.Tensor] = set()
        stack: list[Any] = [] if loss is None else [loss.grad_fn]
        seen = {None, *stack}
        while stack:
            node = stack.pop()
            edges = node.next_functions
            if not edges and hasattr(node, "variable"):
                self.leaves.add(node.variable)
                continue
            self.nodes[node._sequence_nr()] = node
            for earlier, _ in edges:
                if earlier not in seen:
                    seen.add(earlier)
                    stack.append(earlier)
        self._numbers = sorted(self.nodes)
        #: The names of its torch.autograd.Function nodes, which may run backward passes themselves.
        self.functions = {
            type(node).__name__
            for node in self.nodes.values()
            if isinstance(node, BackwardCFunction)
        }

    def before(self, number: int) -> int | None:
        """The newest node that is older than this number."""
        index = bisect_left(self._numbers, number)
        return self._numbers[index - 1] if index else None


@dataclass(eq=False)
class Visit:
    """One call of a unit."""

    unit: Unit
    #: Within the forward of a torch.autograd.Function, as under re-entrant checkpointing.
    in_function: bool
    #: The numbers of the next node, on entering and on leaving.
    first: int
    end: int
    #: These come in the same order on every rank, which the numbers of nodes need not.
    entered: int
    left: int

    def first_node(self, graph: Graph) -> int:
        """The unit's weights are needed until this node has run."""
        caller = graph.before(self.first) if self.in_function else None
        if caller is not None and isinstance(graph.nodes[caller], BackwardCFunction):
            return caller
        return self.first

    def is_in(self, graph: Graph) -> bool:
        node = graph.before(self.end)
        return node is not None and node >= self.first_node(graph)


class Tape:
    """Visits are chosen by whole forward passes, so that all ranks' graphs choose the same ones."""

    def __init__(self) -> None:
        self._waiting: deque[list[Visit]] = deque(maxlen=_PASSES_KEPT)
        self._retired: deque[list[Visit]] = deque(maxlen=_PASSES_KEPT)

    def enter(self, unit: Unit) -> Visit | None:
        """None if no backward pass can come back to this call."""
        recording = torch.is_grad_enabled()
        # Unlike no_grad(), a Function's forward turns off forward-mode derivatives too.
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if not recording and not in_function:
            return None
        number, tick = next_node_number(), next(_ticks)
        visit = Visit(unit, not recording, number, number, tick, tick)
        # A pass begins when the module comes back to the unit that began the last.
        if not self._waiting or self._waiting[-1][0].unit is unit:
            self._waiting.append([])
        self._waiting[-1].append(visit)
        return visit

    @staticmethod
    def leave(visit: Visit) -> None:
        visit.end, visit.left = next_node_number(), next(_ticks)

    def select(self, graph: Graph, all_waiting: bool) -> list[Visit]:
        """The passes that the graph needs. They no longer wait for their first backward pass."""

        def needed(visits: list[Visit]) -> bool:
            if graph.before(max(visits[0].end, visits[-1].end)) is None:
                return False  # The quick answer for all the passes of earlier steps.
            return any(visit.is_in(graph) for visit in visits)

        chosen = [visits for visits in self._retired if needed(visits)]
        for visits in list(self._waiting):
            if all_waiting or needed(visits):
                chosen.append(visits)
                self._waiting.remove(visits)
                self._retired.append(visits)
        return [visit for visits in chosen for visit in visits]

    def is_waiting(self) -> bool:
        """Whether a forward pass has left nodes that no backward pass has come to."""
        return any(
            visit.in_function or visit.end > visit.first
            for visits in self._waiting
            for visit in visits
        )

    def stop_waiting(self) -> None:
        self._retired.extend(self._waiting)
        self._waiting.clear()
