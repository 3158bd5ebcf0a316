"""A sweep's folder: which runs it holds, and which of them a request may reuse.

`sweep.json` lists every problem, risk measure and setting of an agent that the folder has held. Checkpoints name their
runs by the numbers in those lists, which never change, so a request may add to a sweep and reorder it.

Runs are reused only if they are known to be the same: by their settings, their arrays, and the hash of any users' code.
An agent whose runs are not gets a new number. Its earlier runs stay, and serve again if the change is undone.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib.metadata
import inspect
import itertools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import jax
import numpy as np
import xarray as xr

from rsjax.core import InputError, RsjaxWarning
from rsjax.core.numerics import digest
from rsjax.core.user_code import user_parts
from rsjax.io.archive import DamagedFileError, check_version
from rsjax.io.files import read_bytes, replacing
from rsjax.sweep import gather, upgrade
from rsjax.sweep import results_file as names
from rsjax.sweep.cells import Block, Cell, Run, Sweep
from rsjax.sweep.checkpoints import Checkpoint, take_lock, wait_for_lock
from rsjax.version import __version__

Fields = dict[str, str]  # Text for each part of an agent, a problem or a measure, by its path within that.
Numbers = dict[str, dict[str, int]]  # For "agent", "problem" and "risk", the folder's number for each name.

MANIFEST, _VERSION = "sweep.json", 3
_SETTINGS = "record", "dtype", "rollouts", "block_size", "labelled"
_DEEPEST = 24
_UNDO = "Undo the change to resume it, or choose another folder."
_DOUBT = (
    "the code in the runs of agents.{} cannot be compared with the stored one, since it calls back to Python, or "
    "rsjax, JAX or the back end has changed. Unless you stop this and pass same_code=True (--same-code), it is taken "
    "as edited"
)


@dataclasses.dataclass
class StoredAgent:
    """One setting of an agent, as the folder knows it."""

    name: str
    fields: Fields
    episodes: int  # Those for which it was last resolved.
    toolchain: str  # All that decides the hashes in `code`, apart from that code.
    code: dict[str, str]  # For each "problem,risk" in the folder's numbers, the hash of any users' code in that cell.
    opaque: bool = False  # Whether those hashes leave out a part of the code.
    superseded: bool = False  # Whether another version has taken its name, so that `same_code` cannot mean this one.

    def change_from(self, stored: Self) -> str | None:
        """In words, how it is known to differ from `stored`."""
        if change := _changed_fields(f"agents.{self.name}", stored.fields, self.fields):
            return change
        edited = self.toolchain == stored.toolchain and not self.hashes_match(stored)
        return (
            f"the code in the runs of agents.{self.name}, or something that it reads, has changed" if edited else None
        )

    def hashes_match(self, stored: Self) -> bool:
        """Whether it has the same hash in each cell that `stored` has."""
        return stored.code.items() <= self.code.items()


@dataclasses.dataclass
class Manifest:
    """The content of `sweep.json`. The position in each list or mapping is the folder's number."""

    settings: Fields = dataclasses.field(default_factory=dict)
    agents: list[StoredAgent] = dataclasses.field(default_factory=list)
    problems: dict[str, Fields] = dataclasses.field(default_factory=dict)
    risks: dict[str, Fields] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The manifest of `folder`. It is empty if no work has been stored there."""
        path = folder / MANIFEST
        work = [name for name in (names.RESULTS, "regret.png", "checkpoints/*/state.npz") if any(folder.glob(name))]
        if not work:
            return cls()
        if not path.exists():
            raise InputError(f"{folder} holds {work[0]} but no {MANIFEST} to say what made it; choose another folder.")
        try:
            stored = json.loads(read_bytes(path, expansion=4))
            check_version(path, stored["version"], _VERSION)
            if stored["version"] > 1 and stored.pop("checksum", None) != _checksum(stored):
                raise ValueError("it fails its checksum")
            stored = stored if stored["version"] == _VERSION else upgrade.manifest(stored)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, SyntaxError, RecursionError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DamagedFileError(f"{path} is damaged ({fault}); restore it, or choose another folder.") from None
        agents = [StoredAgent(**agent) for agent in stored["agents"]]
        return cls(stored["settings"], agents, stored["problems"], stored["risks"])

    def write(self, folder: Path) -> None:
        """Store it in `folder`."""
        content = {"format": "rsjax sweep", "version": _VERSION, **vars(self), "agents": list(map(vars, self.agents))}
        with replacing(folder / MANIFEST) as scratch:
            scratch.write_text(json.dumps({**content, "checksum": _checksum(content)}, indent=1), encoding="utf-8")

    def admit(self, sweep: Sweep, folder: Path) -> Numbers:
        """Add what is new in `sweep`. It is refused if it changes or leaves out a problem, a measure or a setting."""
        request = sweep.request
        settings = {name: repr(getattr(request, name)) for name in _SETTINGS}
        problems = {label: describe(problem) for label, problem in request.problems.items()}
        risks = {risk.spec: describe(risk) for risk in request.risks}
        for change in filter(None, self._changes(settings, problems, risks)):
            raise InputError(f"{folder} holds a different sweep: {change}. {_UNDO}")
        self.settings, self.problems, self.risks = settings, self.problems | problems, self.risks | risks
        by_problem, by_risk = (dict(zip(held, itertools.count())) for held in (self.problems, self.risks))
        keys = [f"{by_problem[label]},{by_risk[spec]}" for label in problems for spec in risks]
        agents = self._admit_agents(sweep, keys, folder)
        return {"agent": agents, "problem": by_problem, "risk": by_risk}

    def _changes(self, settings: Fields, problems: dict[str, Fields], risks: dict[str, Fields]) -> Iterator[str | None]:
        if self.settings.get("labelled") == "False" != settings["labelled"]:
            yield "its problem was given alone, and so has other draws than one of a grid or a mapping"
        for noun, held, given in [("problem", self.problems, problems), ("risk measure", self.risks, risks)]:
            yield from (f"it has the {noun} {name!r}, which is now left out" for name in held if name not in given)
        yield _changed_fields("", self.settings, settings)
        for label, fields in self.problems.items():
            advice = upgrade.rounding_advice(fields, problems[label])
            yield f"{label!r} {advice}" if advice else _changed_fields(f"problems.{label}", fields, problems[label])
        yield from (_changed_fields(f"risk.{spec}", fields, risks[spec]) for spec, fields in self.risks.items())

    def _admit_agents(self, sweep: Sweep, keys: list[str], folder: Path) -> dict[str, int]:
        """Each agent takes the number of one that plays as it does, under its own name if possible, or a new number."""
        request, wanted = sweep.request, _as_stored(sweep, keys)
        numbers, namesakes, changes = dict[str, int](), collections.defaultdict(list), dict[str, str]()
        for number, stored in enumerate(self.agents):
            namesakes[stored.name].insert(0, number)
        for row, now in enumerate(wanted):
            alike = self._alike(sweep, row, now, namesakes[now.name], folder)
            vouched = [number for number, sure in alike.items() if not sure and not self.agents[number].superseded]
            if found := vouched * request.same_code or [number for number, sure in alike.items() if sure]:
                numbers[now.name] = min(found, key=lambda number: self.agents[number].superseded)
            elif namesakes[now.name]:
                changes[now.name] = now.change_from(self.agents[(vouched or namesakes[now.name])[0]]) or _DOUBT
            for number in set(namesakes[now.name]) - set(vouched):
                self.agents[number].superseded = True
        free = sorted(set(range(len(self.agents))) - set(numbers.values()))
        for row, now in enumerate(wanted):
            if now.name not in numbers:
                renamed = (number for number, sure in self._alike(sweep, row, now, free, folder).items() if sure)
                numbers[now.name] = number = next(renamed, len(self.agents))
                free = [other for other in free if other != number]
            if numbers[now.name] == len(self.agents):
                self.agents.append(now)
            else:
                self.agents[numbers[now.name]] = now
                changes.pop(now.name, None)
        labels = {entry.name: entry.label for entry in request.entries}
        for label, name in {labels[name]: name for name in reversed(changes)}.items():
            change = changes[name].replace("{}", name)
            message = f"{change}, so {label} is played again. Its earlier runs stay in {folder}, in case you undo that."
            warnings.warn(message, RsjaxWarning, stacklevel=2)
        return {now.name: numbers[now.name] for now in wanted}

    def _alike(self, sweep: Sweep, row: int, now: StoredAgent, numbers: list[int], folder: Path) -> dict[int, bool]:
        """Those of these stored agents that `now` is not known to differ from, each with whether it is the same."""
        alike = {}
        for number in numbers:
            stored = self.agents[number]
            if stored.episodes != now.episodes and not _changed_fields("", stored.fields, now.fields):
                _check_extensible(sweep, row, stored.episodes, folder)
            if not now.change_from(stored):
                alike[number] = now.hashes_match(stored) and not now.opaque
        return alike


@dataclasses.dataclass
class Store:
    """A sweep in its folder."""

    folder: Path
    sweep: Sweep
    manifest: Manifest
    numbers: Numbers
    finished: bool = False  # Whether the folder's results are those of the sweep.

    @classmethod
    @contextlib.contextmanager
    def open(cls, out: Path | None, sweep: Sweep) -> Iterator[Self]:
        """Hold the folder `out`, and record the sweep in it. With no `out`, the folder is a temporary one."""
        with contextlib.ExitStack() as stack:
            folder = out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(locked(folder))
            manifest = Manifest.read(folder)
            store = cls(folder, sweep, manifest, manifest.admit(sweep, folder))
            store.finished = (folder / names.RESULTS).exists() and store._has_results()
            manifest.write(folder)
            yield store

    def missing(self) -> list[tuple[Block, int]]:
        """Every block of the sweep, with its finished episodes. A damaged checkpoint is deleted, to be redone."""
        request, blocks, covered = self.sweep.request, [], set[Run]()
        advice = f"Undo the change, or delete {self.folder / 'checkpoints'} to give up that work."
        points, seeds = request.points, set(request.seeds)
        families = {position: job for job in self.sweep.families for position in job.cells}
        positions = {self._numbered((*position, 0))[:3]: position for position in self.sweep.played}
        for path in self.folder.glob("checkpoints/*/lock"):  # A cluster's job can outlive its driver, and may yet save.
            if lock := wait_for_lock(path):
                lock.release()
        wanted = {}
        for checkpoint in Checkpoint.all_in(self.folder):
            with _discarding_if_damaged(checkpoint):  # Runs that are no longer asked for rest in one of their own.
                if (asked := np.array([run[:3] in positions for run in checkpoint.header().runs])).any():
                    wanted[checkpoint if asked.all() else checkpoint.split_off(asked)] = True
        for checkpoint in wanted:
            with _discarding_if_damaged(checkpoint):
                header, _ = checkpoint.read()
                runs = [(*positions[run[:3]], run[3]) for run in header.runs]
                self._check_covers({run[3] for run in runs} - seeds, header.episode, "a checkpoint holds", advice)
                recorded = np.concatenate([episodes for episodes, _ in checkpoint.records(header)])
                block = Block(job := families[runs[0][:3]], runs, header.width, header.runs)
                if (
                    not all(run[:3] in job.cells and run not in covered for run in runs)
                    or Checkpoint.of(self.folder, block) != checkpoint
                    or not np.isin(points[points <= header.episode], recorded).all()
                ):
                    raise DamagedFileError(f"{checkpoint.folder} does not fit this sweep.")
                blocks.append((dataclasses.replace(block, job=job.for_runs(runs)), header.episode))
                covered.update(runs)
        new = self.sweep.new_blocks(covered)
        return blocks + [(dataclasses.replace(block, stored=list(map(self._numbered, block.runs))), 0) for block in new]

    def gather(self, blocks: list[Block], attributes: Mapping[str, object]) -> None:
        """Write the results of the finished blocks, with these further attributes."""
        agents, played = self.manifest.agents, self.numbers["agent"]
        context = json.dumps([self.manifest.problems, self.manifest.risks, self.sweep.request.dtype], sort_keys=True)
        code = {  # By these, results that are combined know an agent that was edited. The first hash must be equal.
            name: [digest(context.encode(), agents[number].toolchain.encode()), _checksum(agents[number].code)]
            for name, number in played.items()
            if any(agents[number].code.values())
        }
        known = {names.AGENT_ORDER: json.dumps([agent.name for agent in agents]), names.AGENT_CODE: json.dumps(code)}
        gather.write_results(self.folder, self.sweep, blocks, self._outline.assign_attrs(attributes, **known))
        if former := [old for n, old in enumerate(agents) if played.get(old.name, n) != n and not old.superseded]:
            for old in former:
                old.superseded = True
            self.manifest.write(self.folder)

    def _numbered(self, run: Run) -> Run:
        agents, problems, risks = self._numbers_by_index
        return agents[run[0]], problems[run[1]], risks[run[2]], run[3]

    @functools.cached_property
    def _numbers_by_index(self) -> tuple[list[int], list[int], list[int]]:
        request, (agents, problems, risks) = self.sweep.request, self.numbers.values()
        return (
            [*agents.values()],
            [problems[label] for label in request.problems],
            [risks[r.spec] for r in request.risks],
        )

    @functools.cached_property
    def _outline(self) -> xr.Dataset:
        played = [self.sweep.request.entries[row].name for row in np.unique(self.sweep.choices.rows)]
        numbers = self.numbers | {"agent": {name: self.numbers["agent"][name] for name in played}}
        return gather.outline(self.sweep).assign_attrs(places=json.dumps(numbers))

    def _has_results(self) -> bool:
        """Whether the stored results are whole, and are those of the sweep. It is refused if it would lose any."""
        path, expected, gatherable = self.folder / names.RESULTS, self._outline, bool(Checkpoint.all_in(self.folder))
        try:
            with names.open_results(path) as results:
                if not {*names.RUN_DIMENSIONS, "optimum_lower", "optimum_upper"} <= {*results.indexes, *results}:
                    raise DamagedFileError(f"{path} has lost a dimension or its optima.")
                self._check_optima(results)
                seeds, episodes = results.seed.values.tolist(), int(results.episode[-1])
                (cells, rest), (our_cells, our_rest) = _summary(results), _summary(expected)
        except DamagedFileError:
            message = f"{path} is damaged, or another program has changed it. It will be built again."
            warnings.warn(message, RsjaxWarning, stacklevel=2)
            return False
        self._check_covers(set(seeds) - set(self.sweep.request.seeds), episodes, f"{self.folder} holds", _UNDO)
        if cells != our_cells and not gatherable:
            raise InputError(
                f"{self.folder} holds results of other agents, problems or risk measures, and no checkpoints from "
                "which to gather them again. Run what is new in another folder: summary, plot and export take several."
            )
        trusted = (
            bool(names.seal_of(path)) or not gatherable
        )  # With no checksum, the checkpoints are the better source.
        return trusted and (cells, rest) == (our_cells, our_rest)

    def _check_covers(self, left_out: set[int], episodes: int, holder: str, advice: str) -> None:
        """Refuse a request that leaves out seeds or episodes which `holder` has finished."""
        if left_out:
            raise InputError(f"{holder} seed {min(left_out)}, which seeds now leaves out. {advice}")
        if episodes > (wanted := self.sweep.request.episodes):
            raise InputError(f"{holder} {episodes:,} episodes, and episodes is now {wanted:,}. {advice}")

    def _check_optima(self, results: xr.Dataset) -> None:
        """If any of these runs are reused, their bounds on each optimum must overlap today's, or one is wrong."""
        if set(names.folder_numbers(results)["agent"].values()).isdisjoint(self.numbers["agent"].values()):
            return
        ends, now = ["optimum_lower", "optimum_upper"], self._outline
        stored = results[ends].reindex(problem=now.problem.values, risk=now.risk.values)
        low, high, new_low, new_high = (part[name].values for part in (stored, now) for name in ends)
        noise = 1e-6 * abs(np.fmax(new_low, new_high)) + 1e-9
        for problem, risk in np.argwhere((low > new_high + noise) | (new_low > high + noise)):
            change = (
                f"the optimum of {now.risk.values[risk]} on {now.problem.values[problem]} was "
                f"{np.fmin(low, high)[problem, risk]:.7g} and is now {np.fmin(new_low, new_high)[problem, risk]:.7g}"
            )
            if user_parts(self.sweep.request.risks[risk]):
                raise InputError(f"{self.folder} holds a different sweep: {change}. {_UNDO}")
            advice = "The stored regrets may be against a wrong optimum; run the sweep in another folder."
            warnings.warn(f"in {self.folder}, {change}. {advice}", RsjaxWarning, stacklevel=3)


def _summary(results: xr.Dataset) -> tuple[object, object]:
    """Which cells some results hold, and the rest that a request decides: seeds, episodes, references and trials."""
    cells = [results[name].values.tolist() for name in names.RUN_DIMENSIONS[:3]]
    chosen = results[names.CHOSEN].values.tolist() if names.is_tuned(results) else None
    trials = [name for name, part in results.variables.items() if f"{names.TUNING}agent" in part.dims]
    others = {name: repr(results[name].values.tolist()) for name in ["seed", *trials]}
    if names.OPTIMUM_SOURCE in results.coords:
        pairs = zip(results[names.OPTIMUM_SOURCE].values.flat, results[names.OPTIMUM].values.flat, strict=True)
        others[names.OPTIMUM] = repr([f"{source} {value:.{4 if source == 'grid' else 17}g}" for source, value in pairs])
    return (cells, chosen, names.folder_numbers(results)), (others, int(results.episode[-1]))


def check_usable(folder: Path) -> None:
    """Refuse a path that cannot be a folder, since it is a file or lies under one."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        fault = "which is a file" if nearest == folder else f"and {nearest} is a file"
        raise InputError(f"out is {folder}, {fault}; give a folder.")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for this process, and clear the scratch files of an earlier one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = take_lock(folder / ".lock")
    except OSError as error:
        raise InputError(f"out is {folder}, which cannot be written: {error.strerror}. Choose another.") from None
    if lock is None:
        raise InputError(f"another process is running a sweep in {folder}; wait for it, or choose another.")
    try:
        for leftover in folder.glob(".*.partial.*"):
            leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _discarding_if_damaged(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except DamagedFileError as error:
        warnings.warn(f"{error} Its runs will be done again.", RsjaxWarning, stacklevel=2)
        shutil.rmtree(checkpoint.folder)


def _as_stored(sweep: Sweep, keys: list[str]) -> list[StoredAgent]:
    """Each agent of the sweep as the folder would know it. `keys` are those of its cells, in their order."""
    request, arrays, agents = sweep.request, dict[int, str](), []

    def code_of(cell: Cell) -> str:
        """A hash of the cell's program, and of the arrays that users' code may have given on the host."""
        if id(shared := cell.shared) not in arrays:
            arrays[id(shared)] = _checksum(
                describe(jax.tree.leaves([shared.task, shared.prepared, shared.referee.menu]))
            )
        own = describe(jax.tree.leaves([cell.parameters.agent, cell.parameters.objective, cell.parameters.risk]))
        return _checksum([cell.code.text, arrays[id(shared)], own])

    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "numpy", "flax", "optax")]
    toolchain = ", ".join([f"rsjax {__version__}", *versions, sweep.backend])
    for row, entry in enumerate(request.entries):
        cells = [sweep.cells[row, *at] for at in np.ndindex(len(request.problems), len(request.risks))]
        code = {key: cell.code.text and code_of(cell) for key, cell in zip(keys, cells, strict=True)}
        opaque = any(cell.code.opaque for cell in cells)
        agents.append(StoredAgent(entry.name, describe(entry.agent), request.episodes, toolchain, code, opaque))
    return agents


def _check_extensible(sweep: Sweep, row: int, episodes: int, folder: Path) -> None:
    """Refuse an agent that would resolve a setting otherwise than it did for this many episodes."""
    request, entry = sweep.request, sweep.request.entries[row]
    for at in np.ndindex(len(request.problems), len(request.risks)):
        task, objective = (cell := sweep.cells[row, *at]).shared.task, cell.parameters.objective
        then, now = (describe(entry.agent.resolve(task, objective, count)) for count in (episodes, request.episodes))
        for path in (path for path in then if now.get(path) != then[path]):
            raise InputError(
                f"{folder} holds a sweep of {episodes:,} episodes, and agents.{entry.name}{path} depends on that "
                f"number, so it cannot become one of {request.episodes:,}. {_UNDO}"
            )


def _changed_fields(owner: str, stored: Fields, now: Fields) -> str | None:
    """In words, the first fields that differ. A field that a later version adds or drops does not orphan a folder."""
    changed = [path for path, text in stored.items() if now.get(path, text) != text]
    # Where a class has changed, so have its fields, and those would hide the cause.
    shown = [path for path in changed if not any(path.startswith(f"{outer}.") for outer in changed)]
    return "; ".join(f"{owner}{path} was {stored[path]} and is now {now[path]}" for path in shown[:3]) or None


def describe(value: object, path: str = "") -> Fields:
    """Text for each part of `value`, by its path. Numbers and names stand as they are, and arrays as hashes."""
    parts: Iterable[tuple[object, object]] = ()
    if value is None or isinstance(value, str | bool):
        text = repr(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        text = type(value).__name__
        parts = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    elif callable(value) or inspect.ismodule(value):
        text = "code"
    elif isinstance(value, Mapping):
        text, parts = f"keys {list(map(str, value))}", value.items()
    elif isinstance(value, tuple | list) and all(isinstance(item, int | str) for item in value):
        text = repr(list(value)) if len(value) <= 8 else f"{len(value)} items {digest(repr(list(value)).encode())}"
    elif isinstance(value, tuple | list):
        text, parts = f"{len(value)} items", enumerate(value)
    elif isinstance(value, int | float) or hasattr(value, "__array__"):
        text = _describe_array(np.asarray(value))
    else:
        text = getattr(value, "__name__", None) or type(value).__name__
    fields = {path: text}
    for name, part in parts if path.count(".") < _DEEPEST else ():
        fields |= describe(part, f"{path}.{name}")
    return fields


def _describe_array(array: np.ndarray) -> str:
    """The last few bits are left out, since they may differ between the machines that build one problem."""
    if array.dtype.kind not in "biuf":
        return digest(repr(array.tolist()).encode())
    if array.ndim == 0:
        return f"{array.item():.11g}"
    fraction, exponent = np.frexp(array.astype(np.float64))
    rounded = np.ldexp(np.round(fraction * 2**32), exponent - 32) + 0.0
    return f"array{list(array.shape)} {digest(rounded.tobytes())}"


def _checksum(content: object) -> str:
    return digest(json.dumps(content, sort_keys=True).encode())
