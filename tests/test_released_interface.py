"""A program written against any release keeps working: nothing that it could use has changed."""

import json

import pytest

from tests.helpers import FIXTURES
from tests.interface import PARTS, REQUIRED, describe

RELEASES = sorted((FIXTURES / "interfaces").glob("*.json"))

# CHANGELOG.md has the upgrade step for these.
CHANGED_DEFAULTS = ("--min-count", "(min_count)")


def breaks(released, today):
    """What is gone or different, and what a released command or call would now have to give."""
    lost = [fact for fact, values in released.items() if not {*values} <= {*today.get(fact, ())}]
    relaxed = [fact for fact in lost if released[fact] == [REQUIRED] and fact in today]
    owner = {fact: fact.rpartition("(" if "(" in fact else " ")[0] for fact in today}
    demanded = [
        fact
        for fact, values in today.items()
        if values == [REQUIRED] and fact not in released and owner[fact] in released
    ]
    return [fact for fact in lost if fact not in relaxed] + demanded


@pytest.mark.parametrize("part", PARTS)
def test_every_released_command_flag_name_argument_and_field_is_still_there(part):
    today = describe(part)
    assert RELEASES
    for path in RELEASES:
        released = json.loads(path.read_bytes())[part]
        broken = [
            fact
            for fact in breaks(released, today)
            if not (fact.endswith(CHANGED_DEFAULTS) and fact in today)
        ]
        assert len(released) > 50 and broken == [], path.name


def test_a_removal_a_change_and_a_new_demand_are_breaks_and_an_addition_is_none():
    released = {"f": ["function"], "f(a)": ["1"], "f(b)": ["2"], "f(c)": [REQUIRED]}
    today = {"f": ["function"], "f(a)": ["3"], "f(c)": ["4"], "f(d)": [REQUIRED], "f(e)": ["5"]}
    assert breaks(released, today | {"g(a)": [REQUIRED]}) == ["f(a)", "f(b)", "f(d)"]
