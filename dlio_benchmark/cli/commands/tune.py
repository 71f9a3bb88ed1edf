"""Find the best settings within a time budget, and where the storage saturates. Start it with mpirun.

It exits 3 if every figure is refuted.
"""

import argparse
import shlex
from functools import partial

from dlio_benchmark.analysis.compare_output import amount, progress_line
from dlio_benchmark.analysis.doubts import allow_flags, with_waiver
from dlio_benchmark.analysis.sweeps import saturation
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.commands._experiments import add_experiment_flags, command_line, folder_for
from dlio_benchmark.cli.commands._verdicts import add_policy_flags, policy_of
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.config.secrets import redact_arguments, redact_settings
from dlio_benchmark.errors import EXIT_INCONCLUSIVE, EXIT_OK
from dlio_benchmark.experiments.experiment import Budget, Experiment, run_experiment
from dlio_benchmark.experiments.tune import Candidate, Tuned, tune
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import counted, format_table

_SHOWN_POINTS = 12


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="workload=NAME KEY=VALUE", help="as for dlio_benchmark")
    parser.add_argument(
        "--over",
        action="append",
        default=[],
        type=flag_type(_values),
        metavar="KEY=A,B,C",
        help="try these values; it can be given several times (default: threads, chunk size and I/O mode)",
    )
    parser.add_argument("--metric", metavar="NAME", help="what to make best (default: the write rate, if there is one)")
    add_experiment_flags(parser)
    add_policy_flags(parser, reads_results=False)
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    return run_experiment(partial(_lead, arguments))


def _lead(arguments: argparse.Namespace, experiment: Experiment) -> int:
    from dlio_benchmark.cli.requests import read_request

    tuned = tune(
        experiment,
        lambda more: read_request(command_line(), [*arguments.overrides, *more], arguments.config_dir),
        dict(arguments.over),
        arguments.metric,
        policy_of(arguments),
        Budget(arguments.budget),
        partial(folder_for, "tune", arguments),
    )
    experiment.say(f"Results: {tuned.folder}")
    if arguments.json:
        print_json(_as_json(tuned))
    else:
        warnings = [f"warning [{notice.code}]: {notice.message}" for notice in tuned.warnings]
        print("\n\n".join([_points_table(tuned), _scaling_text(tuned), *warnings, _best_text(tuned)]), flush=True)
    return EXIT_OK if tuned.winner else EXIT_INCONCLUSIVE


def _values(text: str) -> tuple[str, list[str]]:
    key, _, listed = text.partition("=")
    if not key or not all(values := [value.strip() for value in listed.split(",")]):
        raise ValueError("expected a key and its values, such as streaming.threads=1,2,4")
    return key.lstrip("+").removeprefix("workload."), list(dict.fromkeys(values))


def _as_json(tuned: Tuned) -> Json:
    def point(candidate: Candidate) -> Json:
        measured = candidate.measured
        return {
            "overrides": redact_arguments(candidate.overrides),
            "runs": len(measured),
            "value": candidate.level if measured else None,
            "trust": to_json(worst(series.trust for series in measured)) if measured else None,
        }

    full = saturation(tuned.scaling)
    return {
        "metric": tuned.metric,
        "best": redact_arguments(tuned.best),
        "confirmation": tuned.confirmation and tuned.confirmation.verdict,
        "waived": list(tuned.confirmation.doubts.waived) if tuned.confirmation else [],
        "warnings": [notice.as_json() for notice in tuned.warnings],
        "points": list(map(point, tuned.candidates)),
        "scaling": [
            {
                "ranks": each.ranks,
                "hosts": each.hosts,
                "gib_per_second": each.rate if tuned.scaling_unit == "GiB/s" else None,
                "rate": each.rate,
                "unit": tuned.scaling_unit,
                "limit": each.limit,
            }
            for each in tuned.scaling
        ],
        "saturates_at_ranks": full and full.ranks,
        "limit": tuned.scaling[-1].limit if tuned.scaling else "unknown",
    }


def _points_table(tuned: Tuned) -> str:
    tried = [candidate for candidate in tuned.candidates if candidate.measured]
    tried.sort(key=lambda candidate: (candidate is not tuned.winner, candidate.is_refuted, -candidate.score))
    rows = [[*tuned.candidates[0].values, tuned.metric, "runs", "trust"]]
    for candidate in tried[:_SHOWN_POINTS]:
        figure, trust = (
            amount(candidate.level, candidate.measured[0].unit),
            worst(each.trust for each in candidate.measured),
        )
        rows.append([*redact_settings(candidate.values).values(), figure, str(len(candidate.measured)), str(trust)])
    lines = [format_table([list(map(printable, row)) for row in rows])]
    if len(tried) > _SHOWN_POINTS:
        lines.append(f"{counted(len(tried) - _SHOWN_POINTS, 'other candidate')} did worse.")
    if untried := len(tuned.candidates) - len(tried):
        lines.append(f"The budget left {counted(untried, 'candidate')} untried.")
    return "\n".join(lines)


def _scaling_text(tuned: Tuned) -> str:
    points = tuned.scaling
    rows = [[str(each.ranks), str(each.hosts), amount(each.rate, tuned.scaling_unit), each.limit] for each in points]
    if full := saturation(points):
        where = f"{counted(full.ranks, 'rank')} on {counted(full.hosts, 'host')}"
        finding = f"The rate levels off at {where}. With all the ranks, the limit is {points[-1].limit}."
    else:
        finding = "The rate had not levelled off. Run on more ranks or hosts to find where it does."
    return f"{format_table([['ranks', 'hosts', 'rate', 'limit'], *rows])}\n{finding}"


def _best_text(tuned: Tuned) -> str:
    if not tuned.winner:
        return "No setting is recommended, as every figure is refuted. Tune on the storage itself."
    if not (confirmation := tuned.confirmation):
        return "There was nothing to tune. Name keys with --over."
    evidence = f"Against the default, after {counted(confirmation.pairs, 'pair')}: {progress_line(confirmation)}"
    evidence = with_waiver(evidence, confirmation.doubts)
    if standing := confirmation.doubts.standing:
        evidence += f", on figures that are not proved (to waive that, add {allow_flags(standing)})"
    if not tuned.best:
        return f"{evidence}.\nKeep the default settings: no candidate was clearly better."
    is_sure = confirmation.verdict == "improved"
    best = shlex.join(redact_arguments(tuned.best))
    return f"{evidence}{'' if is_sure else ', which is not confirmed'}.\nBest: {best}"
