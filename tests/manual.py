"""Runs a page's examples on the lab's cluster. `python tests/manual.py PAGE` prints what they now give.

In a console block, `$ ` starts a command, and the other lines are some of its output. A comment before a block may say
`lab: COMMANDS` to prepare the cluster, `file: NAME` to save the block, or `status: 0 0,3` for what each
command may exit with.
"""

import os
import re
import shlex
import subprocess
import sys
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from support import TESTS, mpich_extra

_BLOCK = re.compile(r"((?:<!--[^\n]*-->\n)*)```(\w*)\n(.*?)```", re.S)
_MARK = "@@ status "
_LEAST_LIKENESS = 0.7


class Example(NamedTuple):
    preparation: str
    command: str
    shown: list[str]
    statuses: list[int]  # of which any will do


def examples_in(page):
    examples, preparation = [], ""
    for comments, kind, text in _BLOCK.findall(page.read_text()):
        notes = dict(re.findall(r"<!-- (\w+): (.*) -->", comments))
        preparation += f"{notes.get('lab', '')}\n"
        if "file" in notes:
            preparation += f"printf %s {shlex.quote(text)} > {notes['file']}\n"
        parts = re.split(r"(?m)^\$ ", text.replace("\\\n", ""))[1:] if kind == "console" else []
        for part, status in zip(parts, notes.get("status", "0 " * len(parts)).split(), strict=True):
            command, *shown = part.splitlines()
            examples.append(
                Example(
                    preparation,
                    command,
                    [line for line in shown if line.strip(". ")],
                    list(map(int, status.split(","))),
                )
            )
            preparation = ""
    return examples


def run_examples(examples):
    """The output and the exit status of each. /mnt/test is the cluster's mount, and torchrun starts on every client."""
    on_clients = f'PYTHONPATH={shlex.quote(mpich_extra()["PYTHONPATH"])} with-torchrun as-given "$@"'
    lines = ['cd "$TMPDIR"', f"torchrun() {{ {on_clients}; }}"]
    for example in examples:
        command = example.command.replace("/mnt/test", "$LAB_SHARED")
        lines += [
            example.preparation,
            f"{{ {command}\n}} 2>.err >.out </dev/null; set -- $?; cat .err .out; echo {_MARK}$1",
        ]
    variables = os.environ | {"LAB_IDLE_CPUS": "1", "LAB_STORE_SIZE": "6g"}
    command = [TESTS / "lab/with-cluster", "bash", "-c", "\n".join(lines)]
    output = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout
    output = re.sub(r"/tmp/\S*?/tmp\b", "/home/user", re.sub(r"/tmp/\S*?/shared\b", "/mnt/test", output))
    return [(text, int(status)) for text, status in re.findall(rf"(?s)(.*?){_MARK}(\d+)\n", output)]


def faults_of(example, output, status):
    """Figures may differ, and so may a few words of a line. A code in brackets may not."""
    real = list(map(_words, output.splitlines()))
    faults = [
        f"it did not print: {line}"
        for line in example.shown
        if not any(SequenceMatcher(None, _words(line), each).ratio() >= _LEAST_LIKENESS for each in real)
        or not all(code in output for code in re.findall(r"\[\w+\]", line))
    ]
    return faults + ([f"it exited with {status}"] if status not in example.statuses else [])


def _words(line):
    line = re.sub("not (reached|known)", "0", line)  # which limits a diagnosis has time for varies
    return re.sub(r"[+-]?\d[\d.,:-]*(%| ?([KMG]i?B(/s)?|[mu]?s|min)\b)?", "0", line).split()


if __name__ == "__main__":
    every = examples_in(Path(sys.argv[1]))
    for example, (output, status) in zip(every, run_examples(every), strict=True):
        print(f"$ {example.command}\n{output}", *faults_of(example, output, status), sep="\n!! ")
