"""Finds workload files, and hands them to Hydra once they have passed our own YAML reader."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dlio_benchmark.config import limits
from dlio_benchmark.config.legacy import modernised, with_modern_keys
from dlio_benchmark.config.load import closest, flatten
from dlio_benchmark.config.yamlfile import read_yaml
from dlio_benchmark.errors import InputError

_PACKAGE = Path(__file__).resolve().parent.parent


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


def read_workloads(name: str, files: dict[str, Path]) -> dict[str, dict[str, Any]]:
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


def packaged_values(names: Iterable[str]) -> list[tuple[str, Any]]:
    """The dotted keys and the values of the packaged workloads among those names, and of those that they build on."""
    files = workload_files()
    contents = [content for name in names if name in files for content in read_workloads(name, files).values()]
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
