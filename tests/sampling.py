"""Keeps a sample of a large grid of cases in the usual run, and marks the rest `exhaustive`."""

import itertools
from collections import Counter

import pytest


def sample_grids(items):
    grids = {}
    for item in items:
        if item.get_closest_marker("sample") and hasattr(item, "callspec"):
            grids.setdefault(item.function, []).append(item)
    for cases in grids.values():
        marker = cases[0].get_closest_marker("sample")
        for case in set(cases) - set(_cover(cases, **marker.kwargs)):
            case.add_marker(pytest.mark.exhaustive)


def _cover(cases, together=None):
    """Few cases that hold each pair of values. Of a grid with two axes, each single value."""
    size = together or max(1, min(2, len(cases[0].callspec.params) - 1))
    values = {
        case: [(name, repr(value)) for name, value in case.callspec.params.items()]
        for case in cases
    }
    covers = {case: set(itertools.combinations(values[case], size)) for case in cases}
    missing, used, chosen = set().union(*covers.values()), Counter(), []
    while missing:
        # Among equals, the case with the least used values, so that all get their turn.
        in_turn = sorted(cases, key=lambda case: sum(used[value] for value in values[case]))
        best = max(in_turn, key=lambda case: len(covers[case] & missing))
        missing -= covers[best]
        used.update(values[best])
        chosen.append(best)
    return chosen
