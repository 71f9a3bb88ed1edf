"""The scripts of IOR's -f: directives between IOR START and IOR STOP, with a RUN after each test's."""

import re
from pathlib import Path
from typing import NamedTuple

from dlio_benchmark.config import limits
from dlio_benchmark.config.peer_flags import directives_in
from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError


class Directive(NamedTuple):
    line: int
    name: str
    value: str


def read_script(path: Path) -> list[list[Directive]]:
    """What each test changes. As in IOR, directives that no RUN follows are a test too."""
    text = read_text(path, limits.IOR_SCRIPT_BYTES)
    lines = [" ".join(line.partition("#")[0].split()) for line in text.splitlines()]
    start = next((number for number, line in enumerate(lines, 1) if line.lower() == "ior start"), None)
    if start is None:
        raise InputError("has no line IOR START. Put one before the directives.", str(path))
    tests: list[list[Directive]] = [[]]
    for number, line in enumerate(lines[start:], start + 1):
        if line.lower() == "ior stop":
            break
        if line.lower() == "run":
            tests.append([])
        elif line:
            pairs = directives_in(line)
            # IOR would cut a value at its first space, and take 4 m for 4 bytes.
            if not all(re.fullmatch(r"\S+", part) for pair in pairs for part in pair):
                raise InputError(f"line {number} is not NAME=VALUE, with no space in either. Correct it.", str(path))
            tests[-1] += [Directive(number, name, value) for name, value in pairs]
    return tests if tests[-1] or len(tests) == 1 else tests[:-1]
