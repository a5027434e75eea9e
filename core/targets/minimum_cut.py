"""The minimum cut of a directed graph, by Dinic's algorithm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise

SOURCE, SINK = "source", "sink"


class FlowNetwork:
    def __init__(self) -> None:
        self._capacities: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def add_edge(self, tail: Hashable, head: Hashable, capacity: float) -> None:
        """`capacity` is the cost of having `tail` on the source's side and `head` on the sink's."""
        if tail != head:
            self._capacities[tail][head] = self._capacities[tail].get(head, 0) + capacity
            self._capacities[head].setdefault(tail, 0)

    def find_source_side(self) -> set[Hashable]:
        """Return the smallest source side of a minimum cut, which must be finite. This consumes the capacities."""
        while SINK in (distances := self._compute_distances()):
            self._push_blocking_flow(distances)
        return set(distances)

    def _compute_distances(self) -> dict[Hashable, int]:
        distances: dict[Hashable, int] = {SOURCE: 0}
        queue = list(distances)
        for tail in queue:
            for head, capacity in self._capacities[tail].items():
                if capacity and head not in distances:
                    distances[head] = distances[tail] + 1
                    queue.append(head)
        return distances

    def _push_blocking_flow(self, distances: dict[Hashable, int]) -> None:
        capacities = self._capacities
        successors = {
            tail: [head for head in capacities[tail] if distances.get(head) == distance + 1]
            for tail, distance in distances.items()
        }
        path: list[Hashable] = [SOURCE]
        while path:
            tail = path[-1]
            if tail == SINK:
                edges = list(pairwise(path))
                flow = min(capacities[start][end] for start, end in edges)
                for start, end in edges:
                    capacities[start][end] -= flow
                    capacities[end][start] += flow
                del path[1:]
            elif not (heads := successors[tail]):
                path.pop()
            elif capacities[tail][heads[-1]] and (heads[-1] == SINK or successors[heads[-1]]):
                path.append(heads[-1])
            else:
                heads.pop()
