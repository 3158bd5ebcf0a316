"""The entries of the interface that the user docs show. This runs only when a release is pinned.

It reads code blocks, code cells and spans in backticks. It goes by spelling within one page, and not by types, so it
may take a member or a parameter for shown because another of that name is.
"""

import ast
import contextlib
import json
import re

import rsjax
from tests.release import interface

_FOR_DEVELOPERS = {"api.md", "architecture.md"}
_BLOCK = re.compile(r"^```[\w ]*\n(.*?)^```", re.M | re.S)


class Page:
    """The code of one page or notebook."""

    def __init__(self, path):
        text, blocks = path.read_text(encoding="utf-8"), []
        if path.suffix == ".ipynb":
            cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
            text = "\n".join(source for kind, source in cells if kind == "markdown")
            blocks = [re.sub(r"(?m)^[%!]", "# ", source) for kind, source in cells if kind == "code"]
        spans = re.findall(r"`([^`\n]+)`", _BLOCK.sub("", text))
        blocks += _BLOCK.findall(text)
        self.code, self.calls = "\n".join(spans + blocks), {}
        # The words that are named by themselves: `bonus`, `pooled = true`, `plan(context)`, or a key in a block.
        self.terms = set(re.findall(r"(?m)^\[*(\w+)\]*(?:$|\(| ?=)", "\n".join(spans)))
        self.terms |= set(re.findall(r"(?m)^(\w+) = ", "\n".join(b for b in blocks if re.search(r"(?m)^\[\w", b))))
        for piece in spans + blocks:
            with contextlib.suppress(SyntaxError):
                for call in (node for node in ast.walk(ast.parse(piece)) if isinstance(node, ast.Call)):
                    self.calls.setdefault(ast.unparse(call.func).rpartition(".")[2], []).append(call)

    def has(self, pattern):
        return re.search(rf"(?<![\w-])(?:{pattern})(?![\w-])", self.code) is not None

    def spells_out(self, path):
        package, name = path.split(".")[-2:]
        imported = rf"from {path.rpartition('.')[0]} import (?:\([^)]*|.*)\b{name}"
        return self.has(rf"{package}\.{name}|{imported}")

    def shows_name(self, path, aliases):
        return path.rpartition(".")[2] in self.terms or self.spells_out(path) or any(map(self.has, aliases))

    def shows_member(self, name):
        return name in self.terms or self.has(rf"[\w)\]]*\.{name}|def {name}")


def pages_in(root):
    """The README, the manual and the notebooks of a checkout."""
    paths = [root / "README.md", *sorted(root.glob("docs/*.md")), *sorted(root.glob("notebooks/*.ipynb"))]
    return [Page(path) for path in paths if path.name not in _FOR_DEVELOPERS]


def shown(pages):
    """The entries of the imported package that these pages show."""
    entries, names, settings = {}, interface.public_names(), interface.configuration()
    for entry, value in (interface.commands() | settings).items():
        word = re.escape(entry.split('"')[1] if '"' in entry else re.split("[ .]", entry.removesuffix(" = ..."))[-1])
        if "*" in entry or any(page.has(word) for page in pages):
            entries[entry] = value
    for path, item in names.items():
        name = path.rpartition(".")[2]
        aliases = [entry.split('"')[1] for entry, value in settings.items() if value.get("means") == name]
        if path.count(".") == 2 and names.get(f"rsjax.{name}") is item:  # The shorter name has its parts.
            if any(page.spells_out(path) for page in pages):
                entries[path] = {}
            continue
        if isinstance(item, type):  # `task.lattice` shows the class `Task`.
            aliases.append(rf"{name.lower()}\.\w+")
        if not (showing := [page for page in pages if page.shows_name(path, aliases)]):
            continue
        entries |= _with_parameters(path, item, showing)
        bases = [base for base in getattr(item, "__mro__", ())[1:] if base in names.values() and base is not rsjax.Node]
        inherited = {member for base in bases for member in interface.members(base)}
        for member, value in interface.members(item).items():
            if member not in inherited and (using := [page for page in showing if page.shows_member(member)]):
                entries |= _with_parameters(f"{path}.{member}", value, using)
    return dict(sorted(entries.items()))


def _with_parameters(path, item, pages):
    """A name, the parameters that calls of it pass, and the optional ones that its pages name."""
    described = interface.describe(path, item)
    whole = described.pop(path)
    calls = [call for page in pages for call in page.calls.get(path.rpartition(".")[2], [])]
    positional = whole["positional"][: max((len(call.args) for call in calls), default=0)]
    words = {keyword.arg for call in calls for keyword in call.keywords}
    words |= {term for page in pages for term in page.terms} - set(whole["required"])
    passed = {entry: value for entry, value in described.items() if entry[len(path) + 1 : -1] in words}
    return {path: {"positional": positional, "required": whole["required"]} if calls else {}} | passed
