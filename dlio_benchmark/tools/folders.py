"""The files in a folder of the user's own checkpoints."""

import os
import re
from pathlib import Path

from dlio_benchmark.errors import InputError
from dlio_benchmark.io.tensorfiles.source import Source, sources_among


def sources_under(folder: Path, left_out: Path | None = None) -> dict[str, Source]:
    return sources_among(_files_under(folder, left_out))


def in_order(name: str) -> str:
    """A key with which numbers sort by their value, so that step 2 comes before step 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), name)


def _files_under(folder: Path, trees: Path | None) -> dict[str, Path]:
    """Links are followed, but not one such as `latest`, which is only another name for something listed here."""
    root, found = folder.resolve(), dict[str, Path]()
    if trees and trees.resolve() == root:
        raise InputError("--trees is a folder that is being compared. Choose another.", str(trees))

    def is_alias(path: Path, real: Path) -> bool:
        visible = real.is_relative_to(root) and not any(part[0] == "." for part in real.relative_to(root).parts)
        return path.is_symlink() and visible and real.exists()

    def walk(parent: Path, entered: frozenset[Path]) -> None:
        for path in parent.iterdir():
            real = Path(os.path.realpath(path))
            if path.name.startswith(".") or real in entered or is_alias(path, real):
                continue
            if path.is_dir():
                walk(path, entered | {real})
            elif path.is_file() or not path.exists():  # a dangling link is an error, when it is opened
                found[str(path.relative_to(folder))] = path

    walk(folder, frozenset([root, *root.parents, *([trees.resolve()] if trees else [])]))
    return found
