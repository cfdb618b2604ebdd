"""Whatever a release offered, every later one offers."""

import json
from pathlib import Path

import pytest

from tests.package.surface import describe

RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))


def breaks(before, now):
    """How a call that fitted the arguments `before` might not fit those `now`."""
    if before is None:
        return []
    old, new = before.split(), (now or "").split()
    bare = {word.strip("*="): (at, word) for at, word in enumerate(new)}
    found = []
    for at, word in enumerate(old):
        place, today = bare.pop(word.strip("*="), (None, ""))
        if place is None:
            found.append(f"{word} is gone")
        elif word[0] != "*" and (today[0] == "*" or place != at):
            found.append(f"{word} has moved")
        elif word[-1] == "=" != today[-1]:
            found.append(f"{word} is required")
    return found + [f"{word} is new and required" for _, word in bare.values() if word[-1] != "="]


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("a b= c= *d=", []),
        ("a c= b=", ["b= has moved"]),
        ("a b *c=", ["b= is required"]),
        ("a b=", ["*c= is gone"]),
        ("a b= *c= *d", ["*d is new and required"]),
    ],
)
def test_the_comparison_tells_breaks_from_additions(now, expected):
    assert breaks("a b= *c=", now) == expected


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_arguments_and_flags_still_stand(release):
    released = json.loads(release.read_text())
    today = describe(released["names"], released["flags"])
    faults = []
    for module, names in released["names"].items():
        for name, before in names.items():
            if name not in today["names"][module]:
                faults.append(f"{name} is gone")
            else:
                faults += [
                    f"{name}: {each}" for each in breaks(before, today["names"][module][name])
                ]
    for command, flags in released["flags"].items():
        faults += [
            f"{command} {flag} is gone" for flag in set(flags) - set(today["flags"][command])
        ]
    assert faults == []
