"""A baseline's workload, run until the baseline is good enough, or until it is known whether the storage got worse."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from dlio_benchmark.analysis.changes import is_change, mixed_settings
from dlio_benchmark.analysis.compare import STALLS, CompareOptions, Comparison, by_name, compare, require_alike
from dlio_benchmark.analysis.compare_output import amount, progress_line
from dlio_benchmark.analysis.doubts import allow_flags
from dlio_benchmark.analysis.outlook import USUAL_RUNS, can_be_decided, outlook_lines, outlooks
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config.back_ends import recorded_back_end
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.experiments.experiment import Budget, Experiment, first_free_number, rate_names
from dlio_benchmark.results.schema.training import WORKLOAD_KEYS
from dlio_benchmark.runtime.recorder import recorded_settings
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.units import counted, format_seconds

_MOST_RUNS = 10  # past this, the allowance for drift is all that is left of the interval
_COUNTS = ("checkpoint.num_checkpoints_write", "checkpoint.num_checkpoints_read")
# The keys, or their starts, behind the facts by which `compare` would find the runs unlike afterwards.
_SHAPING_KEYS = (
    *("workflow.train", "workflow.checkpoint", "model.", "run.scale", "run.probes", "checkpoint.mode"),
    *("incremental.", "dataset.record_length_bytes", "train.computation_time.", *WORKLOAD_KEYS),
    *(f"bandwidth.{key}" for key in ("block_size", "transfer_size", "segments", "file_per_process", "random")),
    *(f"metadata.{key}" for key in ("items", "directory_per_rank", "depth", "branching", "write_size", "read_size")),
)


def require_repeatable(baseline: list[Run], ranks: int) -> None:
    for run in baseline:
        if not run.is_ours:
            raise InputError(f"{run.tool} made this baseline. Make one with this tool, or use dlio compare.")
        if run.ranks != ranks:
            raise InputError(
                f"the baseline ran on {counted(run.ranks, 'rank')}, and this job has {ranks}. "
                f"Start it with {run.summary.launch or f'mpirun -n {run.ranks}'}."
            )
    for measured in by_name(baseline).values():
        require_alike(measured)


def require_same_workload(baseline: list[Run], request: Request, options: CompareOptions) -> None:
    """Before any run, as none could be compared."""
    recorded = recorded_settings(Settings()) | baseline[-1].settings  # an earlier release had fewer keys
    old, new = _shape(recorded), _shape(recorded_settings(request.settings))
    if unlike := [
        f"{key} was {old[key]:.60}, and is now {new[key]:.60}" for key in old if new.get(key, old[key]) != old[key]
    ]:
        raise InputError(
            f"the workloads are unlike: {'; '.join(unlike[:3])}. Leave that out, or record another baseline."
        )
    rates, measured = rate_names(request), list(dict.fromkeys(name for run in baseline for name in run.series))
    if missing := [name for name in measured if name not in rates and not options.choices]:
        raise InputError(
            f"the baseline has {missing[0]}, which this run would not measure. Choose others with --metric."
        )


def require_same_set_up(baseline: list[Run], request: Request) -> None:
    """For a recording. A gate would repeat the newest run's settings, and hold them against a mixture."""
    old, new = baseline[-1].settings, json.loads(json.dumps(recorded_settings(request.settings)))
    if changed := [key for key in old if is_change(key) and key != "run.label" and new.get(key, old[key]) != old[key]]:
        raise InputError(
            f"a baseline holds one set-up, and this differs from it in {', '.join(changed[:3])}. "
            "To judge the change, leave out --record. To keep it, record another baseline."
        )


def checkpoint_counts(baseline: list[Run]) -> dict[str, object]:
    """By their keys. mlpstorage writes in one run and reads in another, and a gate's run does both."""
    return {key: max((run.settings.get(key) for run in baseline), key=bool) for key in _COUNTS}


def run_against(
    experiment: Experiment,
    baseline: list[Run],
    request: Request,
    options: CompareOptions,
    budget: Budget,
    folder: Path,
) -> tuple[Comparison, int]:
    """It also returns the number of runs, which go to numbered folders."""
    for line in outlook_lines(judged := outlooks(baseline, options)):
        experiment.say(line)
    measured = by_name(baseline)
    figures = (figure for outlook in judged for figure in measured[outlook.name])
    if doubts := options.policy.doubts(figures).standing:
        experiment.say(f"The baseline is in doubt, so only a regression can show. To pass, add {allow_flags(doubts)}")
    runs, ending = [], None
    for run, most_more in _runs(experiment, request, budget, folder, baseline):
        runs.append(run)
        comparison = compare(baseline, runs, options)
        experiment.say(f"run {len(runs)}: {progress_line(comparison)}")
        verdicts = {metric.judgement.verdict for metric in comparison.metrics}
        is_open = "inconclusive" in verdicts and "regressed" not in verdicts
        if _is_decided(comparison, is_open, len(runs)):
            break
        if is_open and not can_be_decided(baseline, runs, comparison, _MOST_RUNS - len(runs)):
            ending = f"It stopped after {counted(len(runs), 'run')}, as more could not decide this."
            break
        if is_open and not most_more:
            ending = "The budget is spent, and more runs might yet decide this. Raise --budget."
    comparison.warnings.extend(filter(None, [ending]))
    if mixed := mixed_settings(baseline):
        comparison.warnings.append(f"The baseline's runs differ in {', '.join(mixed)}. Its newest run's were used.")
    return comparison, len(runs)


def _is_decided(comparison: Comparison, is_open: bool, runs: int) -> bool:
    """A doubt is no reason to go on, as more runs lift none. Two stalls in a first run can be bad luck."""
    regressed = [metric.name for metric in comparison.metrics if metric.verdict == "regressed"]
    if runs >= USUAL_RUNS:
        return not is_open
    if regressed:
        return not all(name.endswith(STALLS) for name in regressed)
    return all(metric.judgement.is_decided for metric in comparison.metrics)


def record(
    experiment: Experiment,
    earlier: list[Run],
    request: Request,
    options: CompareOptions,
    budget: Budget,
    folder: Path,
    keep: Callable[[Run], list[Run]],
) -> tuple[list[Run], int]:
    """`keep` adds a run to the stored baseline, and gives all that it holds. It returns those, and how many are new."""
    for count, (run, most_more) in enumerate(_runs(experiment, request, budget, folder, earlier), start=1):
        baseline = keep(run)
        rates = (f"{name} {amount(median(series.samples), series.unit)}" for name, series in run.series.items())
        experiment.say(f"run {count}: {', '.join(itertools.islice(rates, 2))}")
        if count >= USUAL_RUNS:  # fewer would not show the drift between runs
            now, best = (outlooks(baseline, options, more_runs) for more_runs in (0, most_more))
            if not any(later.may_be_enough and not each.is_enough for each, later in zip(now, best, strict=True)):
                break
        if not most_more and count < _MOST_RUNS:
            experiment.say("The budget is spent, and more runs would make a better baseline. Raise --budget.")
    return baseline, count


def _runs(
    experiment: Experiment, request: Request, budget: Budget, folder: Path, alike: list[Run]
) -> Iterator[tuple[Run, int]]:
    """Each with the number that could still follow it. The runs that are `alike` give the time of the first."""
    request = replace(request, settings=replace(request.settings, run=replace(request.settings.run, repeat=1)))
    seconds = median(run.seconds for run in alike) if alike else 0
    for number in range(1, _MOST_RUNS + 1):
        most_seconds = min(budget.left_seconds, seconds * (_MOST_RUNS + 1 - number))
        times = f": about {format_seconds(seconds)}, and {format_seconds(max(seconds, most_seconds))} left at most"
        experiment.say(f"starting run {number}{times if seconds else ''}")
        left_seconds = budget.left_seconds
        run = experiment.run(request, folder / str(first_free_number(folder)))
        seconds = left_seconds - budget.left_seconds
        most_more = max(0, min(_MOST_RUNS - number, int(budget.left_seconds / seconds)))
        yield run, most_more
        if not most_more:
            return


def _shape(settings: dict[str, object]) -> dict[str, str]:
    shape = {key: value for key, value in settings.items() if key.startswith(_SHAPING_KEYS)}
    shape["run.restore"] = settings.get("run.restore")
    shape["the tiers"] = settings.get("tiering.mode") if settings.get("tiering.scratch_folder") else "off"
    shape["storing the data"] = recorded_back_end(settings).keeps_data
    return {key: json.dumps(value) for key, value in shape.items()}
