"""How each file of a result folder begins when this benchmark or DLIO wrote it. A name alone proves nothing."""

import os
import re
from pathlib import Path

YAML_MARK = "# Written by dlio_benchmark\n"
LOG_MARK = "Written by dlio_benchmark"

_HEAD_BYTES = 64 * 1024

_STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{6})?"
_LOG_LINES = r"Results: [^\n]+ \(on |warning \[\w+\]: |error: rank \d+ on host |memory: [^\n]+ a rank\n"
_SECTIONS = "model|framework|workflow|dataset|checkpoint|run|bandwidth|metadata"


def _signature(*alternatives: str) -> re.Pattern[bytes]:
    return re.compile("|".join(alternatives).encode(), re.DOTALL)


# Where there are several, the first is today's. The others are DLIO's, and those of releases that left no mark.
SUMMARY = _signature(
    r'\{\s*("trust":\s*\{[^{}]*\},\s*)?'
    rf'"start":\s*"{_STAMP}"(?=.*"metric":).*"(num_accelerators|train_au_percentage)":'
)
NOTES = _signature(r'\{\s*"schema_version":\s*\d+,\s*"tool":\s*\{\s*"name":\s*"dlio_benchmark"')
EPOCH_STATS = _signature(rf'\{{\s*"\d+":\s*\{{\s*"start":\s*"{_STAMP}"', r"\{\}\n\Z")
RANK_OUTPUT = _signature(
    r'\{\s*"num_accelerators":\s*\d+,\s*"num_hosts":',
    r'\{\s*"host_memory_GB":',
    r'\{\s*"\d+":\s*\{\s*"load":\s*\{',
)
LOG = _signature(
    rf"{_STAMP} {LOG_MARK}\n",
    rf"(?={_STAMP} )(.*\n)?{_STAMP} ({_LOG_LINES})",
    rf"(?=\[[A-Z]+\] )(.*\n)?\[[A-Z]+\] {_STAMP} Running DLIO ",
)
CONFIG = _signature(
    YAML_MARK,
    rf"workload:(?=.*\n  ({_SECTIONS}):)\n( [^\n]*\n)+\Z",  # config.yaml
    r"(- [^\n]*\n)*- \+*workload[=.]",  # overrides.yaml
    r"hydra:\n  run:\n    dir: [^\n]*\n( {6}[^\n]*\n)*  output_subdir: [^\n]*\n\Z",  # hydra.yaml
    r"hydra:\n.*(name: dlio_benchmark|path: dlio_benchmark\.configs)\n",
)


def is_signed(path: Path, signature: re.Pattern[bytes]) -> bool:
    """A link, or a file that this user cannot read, is not ours."""
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return bool(signature.match(file.read(_HEAD_BYTES)))
    except (PermissionError, FileNotFoundError):
        return False


def is_foreign(path: Path, signature: re.Pattern[bytes]) -> bool:
    """Whether something has that name, and is not ours."""
    return not is_signed(path, signature) and os.path.lexists(path)
