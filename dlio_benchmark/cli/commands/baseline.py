"""Keep named reference runs, as plain files that can go into git."""

import argparse
from importlib.util import find_spec

from dlio_benchmark.analysis import baseline
from dlio_benchmark.analysis.changes import mixed_settings
from dlio_benchmark.analysis.compare import CompareOptions
from dlio_benchmark.analysis.doubts import Policy, allow_flags
from dlio_benchmark.analysis.outlook import outlook_lines, outlooks
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.cli.commands._flags import add_baselines_flag, find_runs, name_skipped
from dlio_benchmark.cli.program import print_json
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.units import counted, format_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dlio baseline save NAME RUN... [--force] | list | show NAME"
    parser.add_argument("action", choices=("save", "list", "show"))
    parser.add_argument("words", nargs="*", metavar="NAME RUN...", help="a RUN is a result folder, or a folder of them")
    parser.add_argument("--force", action="store_true", help="replace a baseline of that name")
    parser.add_argument("--json", action="store_true")
    add_baselines_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    folder, words = arguments.baselines, arguments.words
    if arguments.action == "save" and len(words) > 1:
        runs = find_runs(words[1:], folder).runs
        print(f"Saved {counted(len(runs), 'run')} as {baseline.save(folder, words[0], runs, arguments.force)}")
        print("\n".join(map(printable, [*_what_it_can_detect(runs), *cautions(runs, Policy())])))
    elif arguments.action == "show" and len(words) == 1:
        runs = find_runs(words, folder).runs
        if arguments.json:
            print_json([run.document for run in runs])
        else:
            print("\n\n".join(map(_described, runs)))
    elif arguments.action == "list" and not words:
        _list(arguments)
    else:
        raise InputError("write one of: dlio baseline save NAME RUN..., dlio baseline list, dlio baseline show NAME.")
    return EXIT_OK


def _what_it_can_detect(runs: list[Run]) -> list[str]:
    """Said now, while more runs can still be taken."""
    if not find_spec("scipy"):
        return ["To see what drop it can detect, install the compare extra."]
    return outlook_lines(outlooks(runs, CompareOptions()))


def cautions(runs: list[Run], policy: Policy) -> list[str]:
    """About a baseline that has just been saved."""
    lines, mixed = [], mixed_settings(runs)
    if len({run.ranks for run in runs}) > 1:
        mixed.append("the number of ranks")
    if mixed:
        lines.append(f"warning: the runs differ in {', '.join(mixed)}. A baseline should hold one set-up.")
    if standing := policy.doubts((run, series) for run in runs for series in run.series.values()).standing:
        lines.append(f"warning: some figures are not proved, so judging them needs {allow_flags(standing)}.")
    return lines


def _list(arguments: argparse.Namespace) -> None:
    entries = []
    for name in baseline.names_in(arguments.baselines):
        try:
            runs = baseline.load(baseline.path_of(arguments.baselines, name))
        except InputError as error:
            name_skipped([str(error)])
            continue
        metrics = ", ".join(dict.fromkeys(metric for run in runs for metric in run.series))
        entries.append(
            {"name": name, "runs": len(runs), "started": runs[0].when, "metrics": metrics, "label": runs[-1].label}
        )
    if arguments.json:
        print_json(entries)
    elif entries:
        print(format_table([list(entries[0]), *([printable(value) for value in entry.values()] for entry in entries)]))
    else:
        print(f"There is no baseline in {arguments.baselines}.")


def _described(run: Run) -> str:
    facts: dict[str, object] = {
        "run": run.path,
        "started": run.when,
        **({"label": run.label} if run.label else {}),
        "ranks": run.ranks,
        "command": run.summary.command,
    }
    for name, series in run.series.items():
        facts[name] = f"{number(series.mean)} {series.unit}, the mean of {len(series.samples)}"
    facts |= {name: value for name, value in run.environment.items() if value is not None}
    return format_table([[printable(name), printable(value)] for name, value in facts.items()])
