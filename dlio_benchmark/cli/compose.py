"""Hydra's part: from a workload's files and the overrides to plain data, within limits. It runs on rank 0 alone."""

import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from dlio_benchmark.config import limits
from dlio_benchmark.config.legacy import modern_key, modernised, with_modern_keys
from dlio_benchmark.config.load import closest, flatten, is_text_key, known_keys
from dlio_benchmark.config.secrets import is_public, redact_arguments, redact_settings
from dlio_benchmark.config.yamlfile import read_yaml
from dlio_benchmark.errors import InputError

_PACKAGE = Path(__file__).resolve().parent.parent

_ROOT = "dlio_benchmark"  # not `config`: mlpstorage ships a file of that name
_EMPTY = "no_workload"
_COMMAND_LINE = "the command line"
_TIME = "${now:%Y-%m-%d}-${now:%H-%M-%S}"
_ROOT_CONFIG = {
    "defaults": ["_self_", {"workload": None}],
    "hydra": {
        "run": {"dir": "hydra_log/${oc.select:workload.model.name,default}/" + _TIME},
        "sweep": {"dir": "multirun/${oc.select:workload.model.name,default}/" + _TIME},
    },
}
_PATH_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.output_subdir")


@dataclass(frozen=True)
class Composed:
    workload: dict[str, Any]
    run_dir: str
    sweep_dir: str
    output_subdir: str | None
    given: dict[str, Any]  # by dotted keys: what the user set, and not what came with a packaged workload


def compose_workload(overrides: list[str], config_dir: str | None) -> Composed:
    names = [value for key, value in map(split_override, overrides) if key == "workload"]
    if not overrides:
        raise InputError("no workload was named. Try workload=llama3_8b, or see --help.")
    name = names[-1].strip("'\"").removesuffix(".yaml") if names else "default"
    files = workload_files(config_dir)
    workloads = _read_workloads(name, files)
    has_references = any("${" in override for override in overrides)
    return _compose(
        name, workloads, overrides, f"{files[name]} with {_COMMAND_LINE}" if has_references else str(files[name])
    )


def compose_overrides(overrides: list[str]) -> Composed:
    """Only what the overrides set, with no workload under them."""
    if any(split_override(override)[0] == "workload" for override in overrides):
        raise InputError("the workload is the baseline's. Leave out workload=NAME.")
    return _compose(_EMPTY, {_EMPTY: {}}, overrides, _COMMAND_LINE)


def expand_sweeps(overrides: list[str]) -> list[list[str]]:
    """The override lists of a --multirun, by Hydra's rules."""
    _check_overrides(overrides)
    with _explained():
        parsed = OverridesParser.create().parse_overrides(
            [_for_hydra(override, sweeping=True) for override in overrides]
        )
        # As in Hydra, a key that is given twice keeps its first place and takes its last value.
        choices = {override.get_key_element(): _choices(override) for override in parsed}
    if not all(choices.values()):
        raise InputError("the sweep has no runs. Change its values.")
    limits.SWEEP_RUNS.check(math.prod(map(len, choices.values())), _COMMAND_LINE)
    return [list(run) for run in itertools.product(*choices.values())]


def split_override(override: str) -> tuple[str, str]:
    """The key, without Hydra's prefixes, and the value as typed."""
    key, _, value = override.partition("=")
    return key.lstrip("+~"), value


def workload_files(config_dir: str | None = None) -> dict[str, Path]:
    """By name. A file in the user's folder beats a packaged one."""
    packaged = _PACKAGE / "configs/workload"  # inside the package when installed, and beside it in a checkout
    folders = [packaged if packaged.is_dir() else _PACKAGE.parent / "configs/workload"]
    if config_dir is not None:
        folders.append(Path(config_dir).expanduser() / "workload")
        if not folders[-1].is_dir():
            raise InputError(
                f"--config-dir must name a folder that holds workload/NAME.yaml; {folders[-1]} is not there."
            )
    patterns = ("*.[yY][mM][lL]", "*.[yY][aA][mM][lL]")
    return {path.stem: path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))}


def _compose(name: str, workloads: Mapping[str, Any], overrides: list[str], source: str) -> Composed:
    store = ConfigStore.instance()
    _check_overrides(overrides)
    _check_syntax_size(_texts_with_references(list(workloads.values())), limits.REFERENCE_SOURCE, source)
    with _limited_references(source), _explained():
        store.store(_ROOT, _ROOT_CONFIG)
        for included, content in workloads.items():
            store.store(included, content, group="workload")
        others = [_for_hydra(override) for override in overrides if split_override(override)[0] != "workload"]
        with initialize(config_path=None, version_base=None, job_name=_ROOT):
            config = compose(_ROOT, [f"workload={_quoted(name)}", *others], return_hydra_config=True)
        workload: Any = OmegaConf.to_container(config.workload, resolve=True)
        if not isinstance(workload, dict):
            raise InputError("the workload must hold keys and values.")
        limits.check_settings_size(workload, source)
        redact_settings(workload)  # so that its secrets are known before a refusal can quote one
        subdir = config.hydra.output_subdir
        folders = str(config.hydra.run.dir), str(config.hydra.sweep.dir), subdir and str(subdir)
    typed = tuple(f"{split_override(override)[0].removeprefix('workload.')}." for override in others)
    packaged = _packaged_values(workloads)
    given = {
        key: value
        for key, value in flatten(workload).items()
        if value is not None and (f"{key}.".startswith(typed) or (key, value) not in packaged)
    }
    return Composed(workload, *folders, given)


def _check_overrides(overrides: list[str]) -> None:
    _check_syntax_size(overrides, limits.OVERRIDE_TEXT, _COMMAND_LINE)
    limits.OVERRIDE_VALUES.check(sum(1 + override.count(",") for override in overrides), _COMMAND_LINE)
    for shown in redact_arguments(overrides):  # a stray secret may itself hold an equals sign
        if "=" not in shown and not shown.startswith("~"):
            raise InputError(f"{shown!r} is not an override. Write workload.KEY=VALUE, and quote any spaces.")


def _for_hydra(override: str, sweeping: bool = False) -> str:
    """Let any key be set without `++`, and let a path hold characters that Hydra's grammar keeps for itself."""
    key, value = split_override(override)
    if override.startswith("~") or key == "workload":
        return override
    if not key.startswith(("workload.", "hydra.", "hydra/")):
        hint = f"workload.{key}" if key.partition(".")[0] in known_keys() else "workload=NAME or workload.KEY=VALUE"
        raise InputError(f"{key} is not a key. Did you mean {hint}?")
    if key == "hydra.searchpath":  # Hydra would read those files itself, with no limits
        raise InputError("hydra.searchpath is not supported. Give your workloads' folder with --config-dir.")
    if key.startswith("hydra/"):
        return override
    if key == "workload.model" and not value.startswith("{"):
        key = "workload.model.name"
    elif key.startswith("workload."):
        key = f"workload.{modern_key(key.removeprefix('workload.'))}"
    is_text = key in _PATH_KEYS or is_text_key(key.removeprefix("workload."))
    is_literal = not re.fullmatch(r"""'.*'|".*"|null|.*\$\{.*""", value) and not (sweeping and "," in value)
    return f"++{key}={_quoted(value) if (is_text or not value.isascii()) and is_literal else value}"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _choices(override: Override) -> list[str]:
    """The plain overrides that one stands for."""
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [f"{key}={override.get_value_element_as_str()}"]
    if not override.is_discrete_sweep():
        raise InputError(f"{key} cannot be swept over an interval. List its values, or use range().")
    if isinstance(sweep := override.value(), RangeSweep):  # Hydra would list a whole range to shuffle it
        if not sweep.step:
            raise InputError(f"the range of {key} has a step of 0. Change it.")
        limits.SWEEP_RUNS.check((sweep.stop - sweep.start) / sweep.step, _COMMAND_LINE)  # type: ignore[operator]
    values = itertools.islice(override.sweep_string_iterator(), limits.SWEEP_RUNS.most + 1)
    return [f"{key}={value}" for value in values]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (HydraException, OmegaConfBaseException, RecursionError) as error:
        override = getattr(error, "override", None)
        if str(error).startswith("Ambiguous value"):
            override, reason = str(error).split("'")[1], "A comma makes a sweep: add --multirun, or quote the value."
        elif override:
            reason = "Hydra cannot parse it; put the value in quotes."
        elif (key := _key_at_fault(error)) and not is_public(key):
            reason = f"the value of {key} holds a ${{...}} that cannot be resolved. Correct it, or write it as \\${{."
        else:
            lines = [line.strip() for line in f"{error}\n{error.__cause__ or ''}".splitlines() if line.strip()]
            reason = f"the configuration cannot be composed: {'; '.join(lines[:2])}. Correct that key or override."
        raise InputError(f"{redact_arguments([override])[0]}: {reason}" if override else reason) from None


def _key_at_fault(error: BaseException) -> str:
    found = re.search(r"full_key: (?:workload\.)?(\S+)", f"{error}\n{error.__cause__ or ''}")
    return found[1] if found else ""


def _check_syntax_size(texts: list[str], size: limits.Limit, source: str) -> None:
    """Before Hydra or OmegaConf parses them. Their parsers are slow, and far slower on nested brackets."""
    size.check(sum(map(len, texts)), source)
    for text in texts:
        steps = (1 if bracket in "[{(" else -1 for bracket in re.findall(r"[][{}()]", text))
        levels = itertools.accumulate(steps, lambda level, step: max(0, level + step), initial=0)
        limits.OVERRIDE_LEVELS.check(max(levels), source)


def _texts_with_references(node: object) -> list[str]:
    if isinstance(node, dict | list):
        children = node.values() if isinstance(node, dict) else node
        return [text for child in children for text in _texts_with_references(child)]
    return [node] if isinstance(node, str) and "${" in node else []


@contextmanager
def _limited_references(source: str) -> Iterator[None]:
    """Count each reference as it is resolved, since no reading of the text can tell what nested ones will come to."""
    resolve, count, text_bytes = GrammarVisitor.visitInterpolation, 0, 0
    refusals: list[InputError] = []

    def resolve_counted(visitor: GrammarVisitor, reference: Any) -> Any:
        nonlocal count, text_bytes
        try:
            count += 1
            if reference.start.start == reference.start.getInputStream().strdata.find("${"):
                text_bytes += reference.start.getInputStream().size  # it is parsed anew each time
            limits.REFERENCES.check(count, source)
            value = resolve(visitor, reference)
            if isinstance(value, Container):
                text_bytes += limits.check_settings_size(OmegaConf.to_container(value), source)
            else:
                text_bytes += len(str(value))
            limits.REFERENCE_TEXT.check(text_bytes, source)
        except InputError as refusal:
            refusals.append(refusal)
            raise
        return value

    # It reads YAML past our reader, and so past its limits.
    OmegaConf.clear_resolver("oc.create")
    GrammarVisitor.visitInterpolation = resolve_counted  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        GrammarVisitor.visitInterpolation = resolve  # type: ignore[method-assign]
        if refusals:  # OmegaConf wraps what is raised within it, or takes a default instead
            raise refusals[0]


def _read_workloads(name: str, files: dict[str, Path]) -> dict[str, dict[str, Any]]:
    """The named workload, and those that its `defaults` list builds on. Together they have one file's limits."""
    included = []
    for entry in _included(name, files, ()):
        included.append(entry)
        limits.INCLUDED_WORKLOADS.check(len(included), files[name])
        limits.check_settings_size([content for _, content in included], files[name])
    return dict(included)


def _included(name: str, files: dict[str, Path], within: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    if name not in files:
        meant = closest(name.lower().replace("-", "_"), files)
        hint = f"Did you mean {meant}?" if meant else "See --help for the list, or add your own with --config-dir."
        raise InputError(f"there is no workload named {name!r}. {hint}")
    if name in within:
        raise InputError("its defaults list leads back to itself. Rename the file.", str(files[name]))
    content = _without_blanks(read_yaml(files[name]))
    if isinstance(content, dict) and list(content) == ["workload"]:  # a run's saved config.yaml
        content = content["workload"]
    if not isinstance(content, dict):
        raise InputError("must hold keys and values, such as `model:` and `checkpoint:`.", str(files[name]))
    content = _in_modern_keys(content)
    yield name, content
    bases = content.get("defaults", [])
    if not isinstance(bases, list) or not all(isinstance(base, str) for base in bases):
        raise InputError("`defaults` must be a list of workload names.", str(files[name]))
    for base in bases:
        if base != "_self_":
            yield from _included(base.removesuffix(".yaml"), files, (*within, name))


def _packaged_values(names: Iterable[str]) -> list[tuple[str, Any]]:
    """The dotted keys and the values of the packaged workloads among those names, and of those that they build on."""
    files = workload_files()
    contents = [content for name in names if name in files for content in _read_workloads(name, files).values()]
    return [entry for content in contents for entry in flatten(content).items()]


def _in_modern_keys(content: dict[str, Any]) -> dict[str, Any]:
    """So that Hydra lets an override beat a file's value, whichever name each uses. References need their names."""
    modern, conflicts = modernised(content)
    return content if conflicts or "${workload" in repr(content) else with_modern_keys(modern)


def _without_blanks(node: Any) -> Any:
    """A key with no value is left out, so that it cannot blank what a base file gave it."""
    if not isinstance(node, dict):
        return node
    return {key: _without_blanks(value) for key, value in node.items() if value is not None}
