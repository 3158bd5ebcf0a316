"""Models in the PRISM language and in JANI. Storm explores their states, through its optional package stormpy."""

import contextlib
import dataclasses
import itertools
import json
import math
import re
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rsjax.core import InputError, TooLargeError, memory_budget, unknown
from rsjax.io.files import decode
from rsjax.io.transitions import reachable
from rsjax.mdp import MDP, Id, Labels, Sense, Start, from_outcomes
from rsjax.mdp.inputs import start_probabilities

Storm = Any
"""The module stormpy, or one of its objects. They have no type annotations."""

_BYTES_PER_STATE = 1500  # With about 20 variables and 2 outcomes a state.
_KINDS = re.compile(
    r"\b(mdp|dtmc|ctmc|ctmdp|ma|pomdp|pta|popta|smg|csg|tsg|lts|(?:non)?deterministic|probabilistic|stochastic)\b(?=\s+\w)"
)
_SYNONYMS = {"nondeterministic": "mdp", "probabilistic": "dtmc", "stochastic": "ctmc"}
_VECTORS = {
    "state-to-choices": "<i8",
    "choice-to-branches": "<i8",
    "branch-to-target": "<i8",
    "branch-to-probability": "<f8",
    "actions/choices/values": "<u4",
}


def is_prism(content: bytes) -> bool:
    """Whether a file holds a module of the PRISM language."""
    text = content[:10_000_000].replace(b"\0", b"")
    return b"endmodule" in text and re.search(rb"\bmodule\s+\w", text) is not None


def is_jani(content: bytes) -> bool:
    """Whether a file is a JANI model."""
    return b"{" in content[:100] and b'"jani-version"' in content.replace(b"\0", b"")


class _Graph(NamedTuple):
    """An explored model. The first five vectors have an entry for each outcome, and the last two for each state."""

    state: np.ndarray
    action: np.ndarray
    to: np.ndarray
    probability: np.ndarray
    paid: np.ndarray
    labels: Labels
    initial: list[int]
    ends: np.ndarray  # Where an episode ends.
    safe: np.ndarray  # Where an action may lead.

    def mdp(self, start: np.ndarray, **options: Any) -> MDP:
        """The part that safe actions can reach from the `start` before an episode ends."""
        pair = self.state * len(self.labels.actions) + self.action
        kept = ~self.ends[self.state] & ~np.isin(pair, pair[~self.safe[self.to]])
        live = reachable(self.state[kept], self.to[kept], start > 0)
        state, action, to, probability, paid = (vector[kept & live[self.state]] for vector in self[:5])
        index, (used, action) = live.cumsum() - 1, np.unique(action, return_inverse=True)
        options["states"] = list(itertools.compress(self.labels.states, live))
        options["actions"] = [self.labels.actions[at] for at in used]
        return from_outcomes(index[state], action, index[to], probability, paid, start=start[live], **options)


@dataclasses.dataclass(frozen=True)
class Description:
    """A parsed model in either language. Calling it with the options of `load` gives an MDP."""

    name: str
    model: Storm  # Always an MDP, since Storm would average the rewards of a Markov chain's overlapping commands.
    chain: bool  # Whether the file says that it is a Markov chain.
    labels: list[str]
    structures: list[str]  # The names of the reward structures. One may be empty.
    variables: list[str]  # In the order of their declarations.
    averaged: frozenset[str] = frozenset()  # The structures whose amount differs among the outcomes of one edge.
    transient: frozenset[str] = frozenset()  # The variables that are no part of a state.
    locations: Mapping[str, tuple[str, list[str]]] = dataclasses.field(default_factory=dict)  # By their variable.

    def __call__(
        self,
        *,
        goal: str | None = None,
        reward: str | None = None,
        cost: str | None = None,
        params: Mapping[str, object] | None = None,
        horizon: int = math.inf,  # type: ignore[assignment]
        start: Start = None,
        **options: Any,
    ) -> MDP:
        sense: Sense = "reward" if cost is None else "cost"
        structure = self._structure(reward, cost)
        until_goal = horizon == math.inf and options.get("discount", 1) == 1
        if goal is None and until_goal:
            raise InputError(
                f"{self.name} does not say when an episode ends; give a goal (--goal), a horizon or a discount. A goal "
                f"is a condition on the variables, or one of the labels: {', '.join(self.labels) or 'it has none'}."
            )
        with _storm(self.name) as storm:
            # As in PRISM, missing the goal costs infinitely much.
            graph = self._graph(storm, goal, params or {}, must_arrive=until_goal and sense == "cost", paying=structure)
        begins = start_probabilities(self._start(start, graph.labels.states, graph.initial), graph.labels)
        if not graph.safe[begins > 0].all():
            raise InputError(
                f"no policy of {self.name} is sure to reach the goal {goal}, so the cost until then is infinite. Add "
                "the states in which it fails to the goal, or give a horizon."
            )
        if graph.ends[begins > 0].all():
            raise InputError(f"{self.name} starts in a state in which the goal holds, or that has no action.")
        return graph.mdp(begins, horizon=horizon, sense=sense, **options)

    def _graph(
        self, storm: Storm, goal: str | None, params: Mapping[str, object], *, must_arrive: bool, paying: str
    ) -> _Graph:
        """The model's states and outcomes, with the amounts of the reward structure `paying`."""
        built, question = self._explore(storm, goal, params)

        def mask(states: Storm) -> np.ndarray:
            return np.bincount(np.fromiter(states, int), minlength=built.nr_states) > 0

        condition = question.get_raw_formula().subformula.subformula
        ends = mask(() if goal is None else storm.model_checking(built, condition).get_truth_values_vector())
        if goal is not None and not ends.any():
            raise InputError(f"{self.name} can reach no state in which the goal {goal} holds; correct it.")
        ends |= mask(built.labeling.get_states("deadlock"))
        safe = mask(storm.analysis.compute_prob01_states(built, question)[1]) if must_arrive else ~mask(())
        first_choice, first_outcome, to, probability, origin = _vectors(storm, built)
        owner = np.repeat(np.arange(built.nr_states), np.diff(first_choice))
        choice = np.repeat(np.arange(built.nr_choices), np.diff(first_outcome))
        if self.chain:
            probability = probability / np.diff(first_choice)[owner[choice]]
            # A chain cannot avoid a command, so it is unsafe wherever it can get to a state that is.
            going = ~ends[owner[choice]]
            safe = ~reachable(to[going], owner[choice][going], ~safe)
        actions, action = (("step",), 0 * owner) if self.chain else _action_names(built, owner, origin)
        paid, labels = _amounts(built.reward_models[paying], owner), Labels(self._state_names(built), actions)
        return _Graph(
            owner[choice], action[choice], to, probability, paid[choice], labels, list(built.initial_states), ends, safe
        )

    def _start(self, start: Start, states: tuple[Id, ...], initial: list[int]) -> Start:
        """The start as `from_outcomes` takes it. Text may name only some variables, and in any order."""
        if isinstance(start, str):
            parts = [f" {part} " for part in "".join(start.split()).split("&")]
            found = [state for state in states if all(part in f" {state} " for part in parts)]
        elif start is None:
            found = [states[index] for index in initial]
        else:
            return start
        if len(found) != 1:
            which = "initial states" if start is None else f"states with {start}"
            raise InputError(
                f"{self.name} has {len(found):,} {which}; give one start, such as --start {(found or states)[0]!r}."
            )
        return {found[0]: 1}

    def _structure(self, reward: str | None, cost: str | None) -> str:
        """The name of the reward structure that was asked for, by its name or by its number from 1."""
        names = [name or str(number) for number, name in enumerate(self.structures, 1)]
        if (reward is None) == (cost is None):
            raise InputError(
                f"give one reward structure of {self.name}, either to minimise (--cost) or to maximise (--reward). It "
                f"has: {', '.join(names) or 'none'}."
            )
        if (wanted := str(cost if reward is None else reward).strip('"')) not in names:
            raise unknown(f"reward structure of {self.name}", wanted, names)
        if (structure := self.structures[names.index(wanted)]) in self.averaged:
            raise InputError(
                f"{self.name} pays different amounts of {structure} at the destinations of one edge. Storm keeps only "
                "their mean, which would understate the risk; pay them on a following edge, or write a table."
            )
        return structure

    def _constants(self, params: Mapping[str, object]) -> str:
        """The values of the constants that the model leaves open, as Storm takes them."""
        kinds = {constant.name: str(constant.type) for constant in self.model.constants if not constant.defined}
        for key in params.keys() - kinds.keys():
            if any(constant.name == key for constant in self.model.constants):
                raise InputError(f"{self.name} gives {key} a value of its own; delete that there, or leave {key} out.")
            raise unknown(f"open constant of {self.name}", key, kinds)
        if missing := [key for key in kinds if key not in params]:
            raise InputError(
                f"{self.name} needs a value for {', '.join(missing)}, such as --param {missing[0]}=VALUE. Its open "
                f"constants are: {', '.join(kinds)}."
            )
        forms = {"int": ("a whole number", r"-?\d+"), "bool": ("true or false", "true|false")}
        values = {key: re.sub(r"\.0$", "", str(value).lower()) for key, value in params.items()}
        for key, value in values.items():
            what, pattern = forms.get(kinds[key], ("a number", r"-?\d+/[1-9]\d*|-?\d*\.?\d+(e[+-]?\d+)?"))
            if not re.fullmatch(pattern, value):
                raise InputError(f"the constant {key} of {self.name} is {params[key]!r}; it must be {what}.")
        return ",".join(f"{key}={value}" for key, value in values.items())

    def _explore(self, storm: Storm, goal: str | None, params: Mapping[str, object]) -> tuple[Storm, Storm]:
        """The states that can be reached up to the goal, and the question whether it is reached."""
        constants, condition = self._constants(params), "false" if goal is None else str(goal).strip()
        condition = f'"{condition}"' if condition in (*self.labels, "deadlock") else condition
        for label in set(re.findall('"(.*?)"', condition)) - {*self.labels, "deadlock"}:
            raise unknown(f"label of {self.name}", label, self.labels)
        try:
            question = storm.parse_property(f"Pmax=? [F ({condition})]", self.model)
        except (RuntimeError, storm.exceptions.StormError):
            error = unknown(f"goal of {self.name}", goal, self.labels)
            raise InputError(f"{error} A goal may also be a condition on the variables, such as x=3 & y>0.") from None
        model, (question,) = storm.instantiate_constants(self.model, constants, question)
        description = storm.io.SymbolicModelDescription(model)
        options, limits = storm.BuilderOptions(question, description), storm.developer.ExplicitModelBuilderOptions()
        for part in ("all_reward_models", "state_valuations", "choice_labels", "choice_origins"):
            getattr(options, f"set_build_{part}")()
        options.set_exploration_checks()  # Otherwise a variable that leaves its range wraps round.
        limits.exploration_state_limit = most = memory_budget() // _BYTES_PER_STATE
        built = storm.developer.make_explicit_model_builder(description, options, None, limits).build()
        if built.nr_states >= most:
            raise TooLargeError(
                f"{self.name} has over {most:,} states, the most that fit in this machine's memory. Use smaller "
                "constants or an earlier goal."
            )
        return built, question

    def _state_names(self, built: Storm) -> tuple[str, ...]:
        """Each state as the condition that holds only there, such as x=3 & done=false."""
        valuations, columns = built.state_valuations, []
        variables = {variable.name: variable for variable in valuations.get_all_variables()}
        rank = {name: at for at, name in enumerate(dict.fromkeys([*self.variables, *sorted(variables)]))}
        for name in sorted(variables, key=rank.__getitem__):
            shown, words = self.locations.get(name, (name, []))
            if name not in self.transient and len(words) != 1:
                values, index = np.unique(valuations.get_values_states(variables[name]), return_inverse=True)
                texts = [f"{shown}={words[value] if words else json.dumps(value)}" for value in values.tolist()]
                columns.append(np.array(texts, object)[index].tolist())
        return tuple(map(" & ".join, zip(*columns, strict=True))) or ("true",)


def read_prism(content: bytes, name: str) -> Description:
    """A file in the PRISM language."""
    text = re.sub("//.*", "", decode(content, name))  # Storm takes only ASCII, even in a comment.
    keyword = _KINDS.search(
        re.sub(r'(?s)\bmodule\b.*?\bendmodule\b|"\w*"|\b(const|formula|global|label)\b.*?;', "", text) + " end"
    )
    chain = _is_chain(keyword[1] if keyword else "mdp", name)
    with _storm(name) as storm, tempfile.TemporaryDirectory() as folder:
        text = re.sub(r'\b(dtmc|probabilistic|nondeterministic)\b(?!")', "mdp", text) if keyword else f"mdp {text}"
        (path := Path(folder, "model")).write_text(text, encoding="utf-8")
        model = storm.parse_prism_program(path, simplify=False)
    declared = ["".join(found) for found in re.findall(r"(\w+)\s*:\s*(?:\[|bool\b|int\b)|=\s*(\w+)\s*[,\]]", text)]
    labels, structures = ([item.name for item in items] for items in (model.labels, model.reward_models))
    return Description(name, model, chain, labels, structures, declared)


def read_jani(content: bytes, name: str) -> Description:
    """A file in JANI. Its transient variables are its labels and its reward structures."""
    try:
        source = json.loads(decode(content, name))
        chain = _is_chain(str(source["type"]), name)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{name} is not valid JANI, which is a JSON object with a type: {error}.") from None
    with _storm(name) as storm:
        model, _ = storm.parse_jani_model_from_string(json.dumps(source | {"type": "mdp", "properties": []}))
    shared = [item for item in source.get("variables", []) if item.get("transient")]
    labels = [item["name"] for item in shared if item["type"] == "bool"]
    structures = [item["name"] for item in shared if item["type"] != "bool"]
    averaged = frozenset(
        structure
        for automaton in source["automata"]
        for edge in automaton["edges"]
        for structure in structures
        if len({_assigned(destination, structure) for destination in edge["destinations"]}) > 1
    )
    variables = [
        item for scope in (model.global_variables, *(part.variables for part in model.automata)) for item in scope
    ]
    transient = frozenset(item.expression_variable.name for item in variables if item.is_transient)
    locations = {
        part.location_variable.name: (part.name, [at.name for at in part.locations]) for part in model.automata
    }
    declared = [*locations, *(item.expression_variable.name for item in variables)]
    return Description(name, model, chain, labels, structures, declared, averaged, transient, locations)


def _assigned(destination: Mapping[str, Any], variable: str) -> str:
    """What a destination of a JANI edge assigns to a variable, as text."""
    return str([item["value"] for item in destination.get("assignments", []) if item["ref"] == variable])


def _is_chain(kind: str, name: str) -> bool:
    """Whether a model of this kind is a Markov chain. Any other but an MDP is refused."""
    if (kind := _SYNONYMS.get(kind, kind)) not in ("mdp", "dtmc"):
        raise InputError(f"{name} is a model of the kind {kind.upper()}; rsjax reads only MDPs and DTMCs.")
    return kind == "dtmc"


@contextlib.contextmanager
def _storm(name: str) -> Iterator[Storm]:
    """stormpy, with its errors as `InputError`, and without the copy of them that it writes to standard output."""
    try:
        import stormpy
        import stormpy.developer
    except ImportError:
        raise InputError(
            f"{name} is a PRISM or JANI model, which needs stormpy (under the GPL); install it with: "
            "pip install 'stormpy>=2.0'"
        ) from None
    level = stormpy.developer.get_log_level()
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    try:
        yield stormpy
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        reason = re.sub(r"^\w+Exception: |(?<=in )\S*model\b", "", str(error)).strip()
        raise InputError(f"Storm cannot read {name}: {reason}") from None
    finally:
        stormpy.developer.set_log_level(level)


def _vectors(storm: Storm, built: Storm) -> list[np.ndarray]:
    """The `_VECTORS` of a model. They come through a UMB archive, since stormpy hands out one entry at a time."""
    options = storm.io.UmbExportOptions()
    options.compression, options.allow_choice_origins_as_actions = storm.io.CompressionMode.NO_COMPRESSION, True
    with tempfile.TemporaryDirectory() as folder:
        storm.io.export_to_umb(built, path := Path(folder, "model.umb"), options=options)
        with tarfile.open(path) as archive:
            files = {item.name: file.read() for item in archive if (file := archive.extractfile(item))}
    return [np.frombuffer(files[f"{name}.bin"], dtype) for name, dtype in _VECTORS.items()]


def _amounts(structure: Storm, owner: np.ndarray) -> np.ndarray:
    """What each choice pays: the reward of its state, and that of its action."""
    paid = np.array(structure.state_rewards)[owner] if structure.has_state_rewards else np.zeros(len(owner))
    return paid + structure.state_action_rewards if structure.has_state_action_rewards else paid


def _action_names(built: Storm, owner: np.ndarray, origin: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """The names of the actions, and each choice's index among them. `origin` numbers the sets of commands.

    A choice is called by its label. Its commands, as module.number, serve where it has none or where a state has
    two choices with that label.
    """
    _, examples, origin = np.unique(origin, return_index=True, return_inverse=True)
    commands = [" ".join(_commands(built.choice_origins, choice)) for choice in examples]
    labels = [" ".join(built.choice_labeling.get_labels_of_choice(choice)) for choice in examples]
    names = [label or own for label, own in zip(labels, commands, strict=True)]
    pair = owner * len(names) + np.unique(names, return_inverse=True)[1][origin]
    _, pair, counts = np.unique(pair, return_inverse=True, return_counts=True)
    for index in np.unique(origin[counts[pair] > 1]):
        names[index] = f"{labels[index]} ({commands[index]})"
    actions, index = np.unique(names, return_inverse=True)
    return tuple(actions.tolist()), index[origin]


def _commands(origins: Storm, choice: int) -> list[str]:
    """The commands or edges that make up a choice, each as its module's name and its number there, from 1.

    Storm orders the edges of a JANI automaton by their location and then by their action.
    """
    if origins.is_prism_choice_origins():
        origins = origins.as_prism_choice_origins()
        taken = set(origins.get_command_set(choice))
        return [
            f"{module.name}.{number}"
            for module in origins.program.modules
            for number, command in enumerate(module.commands, 1)
            if command.global_index in taken
        ]
    origins = origins.as_jani_choice_origins()
    edges = map(origins.model.decode_automaton_and_edge_index, origins.get_edge_index_set(choice))
    return [f"{origins.model.automata[automaton].name}.{edge + 1}" for automaton, edge in edges]
