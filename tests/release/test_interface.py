"""What the user docs of the releases show keeps working, unless the changelog announces a change."""

import json
from pathlib import Path

import pytest

import rsjax
from tests.release import interface

ROOT = Path(__file__).parents[2]
CHANGELOG = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
RELEASED = json.loads((ROOT / "tests" / "fixtures" / "fbd2ff6" / "interface.json").read_text(encoding="utf-8"))


def test_what_the_released_docs_show_is_kept_or_announced():
    broken = interface.broken(RELEASED, interface.current(), interface.announced(CHANGELOG, since="0.2.0"))
    changes = "\n".join(
        f"`{name}` was {was} and is {'gone' if now is None else now}" for name, (was, now) in broken.items()
    )
    assert not broken, f"Undo these changes, or name each in CHANGELOG.md under {interface.ANNOUNCEMENTS!r}:\n{changes}"


def test_the_changelog_begins_with_this_version():
    assert CHANGELOG.split("\n## ")[1].split()[0] == rsjax.__version__


@pytest.mark.parametrize(
    ("now", "excused", "broken"),
    [
        (lambda a, b=0, new=0, *, c=1: None, [], []),
        (lambda b, a, *, c=1: None, [], ["f"]),
        (lambda a, b, new, *, c=1: None, [], ["f"]),
        (lambda a, b, *, c=2: None, [], ["f(c)"]),
        (lambda a, b: None, ["f"], ["f(c)"]),
        (lambda a, b: None, ["f(c)"], []),
        (None, [], ["f", "f(a)", "f(b)", "f(c)"]),
        (None, ["f"], []),
    ],
)
def test_a_break_is_found_unless_it_is_excused(now, excused, broken):
    released = interface.describe("f", lambda a, b, *, c=1: None)
    assert list(interface.broken(released, interface.describe("f", now) if now else {}, excused)) == broken


def test_only_the_steps_of_later_releases_excuse_a_break():
    step = interface.ANNOUNCEMENTS
    changelog = f"\n## 3\n`a`\n{step}\n`b`, `c`\n### Other\n`d`\n## 2\n{step}\n`e`\n## 1\n{step}\n`f`\n"
    assert interface.announced(changelog, since="1") == {"b", "c", "e"}
