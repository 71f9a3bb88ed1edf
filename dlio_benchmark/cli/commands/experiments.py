"""`dlio ab`, `gate` and `tune`, which run under a launcher. Only rank 0 composes requests, so only it loads Hydra."""

import argparse
import shlex
from functools import partial

from dlio_benchmark.analysis import baseline
from dlio_benchmark.analysis.compare import sittings_of
from dlio_benchmark.analysis.compare_output import amount, progress_line
from dlio_benchmark.analysis.doubts import allow_flags, with_waiver
from dlio_benchmark.analysis.outlook import outlook_lines, outlooks
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.sweeps import saturation
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.commands._experiment_flags import add_experiment_flags, command_line, folder_for
from dlio_benchmark.cli.commands._flags import (
    add_baselines_flag,
    add_policy_flags,
    add_verdict_flags,
    compare_options,
    find_runs,
    policy_of,
    print_comparison,
)
from dlio_benchmark.cli.commands.baseline import cautions
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.config import fields
from dlio_benchmark.config.secrets import redact_arguments, redact_settings
from dlio_benchmark.errors import EXIT_INCONCLUSIVE, EXIT_OK, InputError
from dlio_benchmark.experiments.ab import prepare_sides, take_turns
from dlio_benchmark.experiments.experiment import Budget, Experiment, run_experiment
from dlio_benchmark.experiments.gate import (
    checkpoint_counts,
    record,
    require_repeatable,
    require_same_set_up,
    require_same_workload,
    run_against,
)
from dlio_benchmark.experiments.tune import Candidate, Tuned, tune
from dlio_benchmark.extras import require
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import counted, format_table

_SHOWN_POINTS = 12


def configure_ab(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="workload=NAME KEY=VALUE", help="as for dlio_benchmark")
    for side in "ab":
        parser.add_argument(
            f"--{side}",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help=f"an override for side {side.upper()} alone; it can be given several times",
        )
        parser.add_argument(
            f"--switch-{side}",
            type=flag_type(_switch_command),
            metavar="COMMAND",
            help=f"run this, untimed and with no shell, to put side {side.upper()} in force",
        )
    parser.add_argument(
        "--switch-on-each-host", action="store_true", help="run those commands once on each host, and not once in all"
    )
    add_experiment_flags(parser)
    add_verdict_flags(parser, reads_results=False)


def run_ab(arguments: argparse.Namespace) -> int:
    """Is set-up B worse than A? It runs them in turn until that is known. Start it with mpirun.

    It exits 1 if a metric regressed, and 3 if the budget was spent first or a figure is not proved.
    """
    switches = {side: line for side, line in (("a", arguments.switch_a), ("b", arguments.switch_b)) if line}
    if len(switches) == 1 or (arguments.switch_on_each_host and not switches):
        raise InputError("give both --switch-a and --switch-b, so that each side can be put in force.")
    return run_experiment(lambda experiment: _lead_ab(experiment, arguments, switches), Experiment)


def _lead_ab(experiment: Experiment, arguments: argparse.Namespace, switches: dict[str, str]) -> int:
    from dlio_benchmark.cli.requests import read_request

    budget, options = Budget(arguments.budget), compare_options(arguments)
    requests = {
        side: read_request(command_line(), [*arguments.overrides, *own], arguments.config_dir)
        for side, own in (("a", arguments.a), ("b", arguments.b))
    }
    sides = prepare_sides(experiment, requests, options, switches, arguments.switch_on_each_host)
    folder = folder_for("ab", arguments)
    comparison = take_turns(experiment, sides, options, budget, folder, switches)
    experiment.say(f"Results: {folder}")
    status = print_comparison(comparison, arguments)
    experiment.switch_to("a")
    return status


def _switch_command(line: str) -> str:
    if not shlex.split(fields.command(line)):
        raise ValueError("expected a command")
    return line


def configure_gate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help="a baseline's name or file, a run, or a folder of runs")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to its settings")
    parser.add_argument(
        "--record",
        action="store_true",
        help="make the baseline of that name from workload=NAME and the overrides, or add a sitting to it",
    )
    add_experiment_flags(parser)
    add_verdict_flags(parser)
    add_baselines_flag(parser)


def run_gate(arguments: argparse.Namespace) -> int:
    """Is the storage worse than when a baseline was made? It runs that workload again. Start it with mpirun.

    It exits 1 if a metric regressed, and 3 if the runs cannot tell or a figure is not proved. --record exits 0.
    """
    require("compare", "a gate", "scipy")
    if arguments.record and arguments.format not in (None, "json"):
        raise InputError(f"--record gives no verdict, so --{arguments.format} has nothing to show. Leave it out.")
    lead = _lead_recording if arguments.record else _lead_gate
    return run_experiment(lambda experiment: lead(experiment, arguments), Experiment)


def _lead_gate(experiment: Experiment, arguments: argparse.Namespace) -> int:
    budget, options = Budget(arguments.budget), compare_options(arguments)
    runs = find_runs([arguments.baseline], arguments.baselines).runs
    request = _gate_request(experiment, arguments, runs)
    folder = folder_for("gate", arguments)
    comparison, count = run_against(experiment, runs, request, options, budget, folder)
    experiment.say(f"Results: {folder}")
    return print_comparison(comparison, arguments, runs=count)


def _lead_recording(experiment: Experiment, arguments: argparse.Namespace) -> int:
    budget, options, place = (
        Budget(arguments.budget),
        compare_options(arguments),
        (arguments.baselines, arguments.baseline),
    )
    earlier = baseline.stored_runs(*place)
    request = _gate_request(experiment, arguments, earlier)
    baseline.require_writable(*place)
    folder = folder_for("gate", arguments)
    runs, count = record(experiment, earlier, request, options, budget, folder, partial(baseline.add, *place))
    experiment.say(f"Results: {folder}")
    path, found, sittings = baseline.path_of(*place), outlooks(runs, options), len(sittings_of(runs))
    if arguments.format == "json":
        metrics = [
            {
                "name": each.name,
                "detectable_percent": each.detectable_percent,
                "threshold_percent": each.goal.threshold_percent,
            }
            for each in found
        ]
        print_json(
            {"baseline": str(path), "runs": count, "all_runs": len(runs), "sittings": sittings, "metrics": metrics}
        )
    else:
        saved = f"Saved {counted(count, 'run')} in {path}, which has {len(runs):,} in {counted(sittings, 'sitting')}."
        print("\n".join(map(printable, [saved, *outlook_lines(found), *cautions(runs, options.policy)])), flush=True)
    return EXIT_OK


def _gate_request(experiment: Experiment, arguments: argparse.Namespace, runs: list[Run]) -> Request:
    """That of the baseline's runs again. Only a recording may name a workload, and a first one must."""
    from dlio_benchmark.cli.requests import read_request, request_again

    options, overrides = compare_options(arguments), arguments.overrides
    require_repeatable(runs, experiment.ranks)
    if arguments.record and any(word.startswith("workload=") for word in overrides):
        request = read_request(command_line(), overrides, arguments.config_dir)
    elif runs:
        request = request_again(
            command_line(), runs[-1].summary, checkpoint_counts(runs), overrides, arguments.config_dir
        )
    else:
        raise InputError(
            f"there is no baseline {arguments.baseline} yet. Name its workload, as with workload=llama3_8b."
        )
    experiment.check(request, options)
    if runs:
        require_same_workload(runs, request, options)
    if runs and arguments.record:
        require_same_set_up(runs, request)
    return request


def configure_tune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="workload=NAME KEY=VALUE", help="as for dlio_benchmark")
    parser.add_argument(
        "--over",
        action="append",
        default=[],
        type=flag_type(_grid_values),
        metavar="KEY=A,B,C",
        help="try these values; it can be given several times (default: threads, chunk size and I/O mode)",
    )
    parser.add_argument("--metric", metavar="NAME", help="what to make best (default: the write rate, if there is one)")
    add_experiment_flags(parser)
    add_policy_flags(parser, reads_results=False)
    parser.add_argument("--json", action="store_true")


def run_tune(arguments: argparse.Namespace) -> int:
    """Find the best settings within a time budget, and where the storage saturates. Start it with mpirun.

    It exits 3 if every figure is refuted.
    """
    return run_experiment(lambda experiment: _lead_tune(experiment, arguments), Experiment)


def _lead_tune(experiment: Experiment, arguments: argparse.Namespace) -> int:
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
        print_json(_tuned_json(tuned))
    else:
        warnings = list(map(str, tuned.warnings))
        print("\n\n".join([_points_table(tuned), _scaling_text(tuned), *warnings, _best_text(tuned)]), flush=True)
    return EXIT_OK if tuned.winner else EXIT_INCONCLUSIVE


def _grid_values(text: str) -> tuple[str, list[str]]:
    key, _, listed = text.partition("=")
    if not key or not all(values := [value.strip() for value in listed.split(",")]):
        raise ValueError("expected a key and its values, such as streaming.threads=1,2,4")
    return key.lstrip("+").removeprefix("workload."), list(dict.fromkeys(values))


def _tuned_json(tuned: Tuned) -> Json:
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
