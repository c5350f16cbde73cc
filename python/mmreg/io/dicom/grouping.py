"""Groups items by key, by similarity or by position."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol


class Positioned(Protocol):
    """A plane or a slice."""

    @property
    def position_tolerance(self) -> float:
        """The distance along the normal, in millimetres, within which another is at the same position."""


def group_by_key[Item](items: Iterable[Item], get_key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Group `items` by equal keys, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def merge_similar_groups[Item](
    groups: Iterable[list[Item]], are_similar: Callable[[Item, Item], bool]
) -> list[list[Item]]:
    """Append each of `groups` to the first earlier one whose first item is similar to its own."""
    merged_groups: list[list[Item]] = []
    for group in groups:
        for merged_group in merged_groups:
            if are_similar(merged_group[0], group[0]):
                merged_group.extend(group)
                break
        else:
            merged_groups.append(list(group))
    return merged_groups


def group_by_position[Item: Positioned](
    items: Sequence[Item], get_position: Callable[[Item], float]
) -> list[list[Item]]:
    """Sort `items` by position, and group those within their `position_tolerance` of a group's first."""
    groups: list[list[Item]] = []
    for item in sorted(items, key=get_position):
        if not groups or get_position(item) - get_position(groups[-1][0]) > item.position_tolerance:
            groups.append([])
        groups[-1].append(item)
    return groups


def group_increasing_runs[Item](
    items: Iterable[Item], get_value: Callable[[Item], float]
) -> list[list[Item]]:
    """Split `items` before each one whose value is not above that of its predecessor."""
    runs: list[list[Item]] = []
    for item in items:
        if not runs or get_value(item) <= get_value(runs[-1][-1]):
            runs.append([])
        runs[-1].append(item)
    return runs
