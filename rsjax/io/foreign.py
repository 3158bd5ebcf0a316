"""Other tools' model files, which are recognised so that the refusal can say what they are."""

import re
from pathlib import Path

from rsjax.core import InputError

# What a file is, the endings of its name, and patterns that its text has all of.
_FORMATS = (
    ("a Storm model in the DRN format", ".drn", [rb"^@type\b", rb"^@(model|nr_states)\b"]),
    ("a JANI model, for Storm or Modest", ".jani", [rb'"jani-version"\s*:']),
    ("a model in the PRISM language", ".prism .pm .nm .sm", [rb"^[ \t]*module[ \t]+\w", rb"\bendmodule\b|'[ \t]*="]),
    (
        "a model in Cassandra's POMDP or MDP format",
        ".pomdp",
        [rb"^[ \t]*states[ \t]*:", rb"^[ \t]*(discount|values|T|R)[ \t]*:"],
    ),
    (
        "part of a PRISM or Storm model in their explicit format",
        ".tra .sta .lab .srew .trew .rew",
        [rb"\A\s*(mdp|dtmc|ctmc)\s+\d+ \d+ |\A# Transitions \("],
    ),
)


def refuse_foreign(content: bytes, name: str) -> None:
    """Refuse a file that is not a transition table by the name of its format, if that is known."""
    head = content[:1_000_000].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    by_text = [kind for kind, _, patterns in _FORMATS if all(re.search(p, head, re.M) for p in patterns)]
    by_name = [kind for kind, endings, _ in _FORMATS if Path(name).suffix.lower() in endings.split()]
    for kind in by_text + by_name:
        raise InputError(
            f"{name} is {kind}, which rsjax does not read. Write its transitions as a table with the columns state, "
            "action, next_state, probability and reward."
        ) from None
