"""The checkpoints that a training run takes: when they are due, and their place in its result."""

from dlio_benchmark.config.schema import MAX_CHECKPOINTS, Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.placement import placement_for
from dlio_benchmark.workloads.checkpoint.plan import ENDLESS, Names, make_plan


def checkpoint_names(settings: Settings, steps: int, is_open_ended: bool = False) -> Names:
    """For epochs of that many steps. DLIO names an epoch's checkpoint for the step to come."""
    options, end = settings.checkpoint, ENDLESS if is_open_ended else settings.train.epochs + 1
    if not settings.workflow.checkpoint:
        return Names(range(0))
    if not (every := options.steps_between_checkpoints):
        epochs = range(options.checkpoint_after_epoch, end, options.epochs_between_checkpoints)
        return Names(range(steps + 1, steps + 2), epochs)
    if steps // every * (1 if is_open_ended else settings.train.epochs) > MAX_CHECKPOINTS:
        raise InputError(
            f"that makes over {MAX_CHECKPOINTS:,} checkpoints. Raise checkpoint.steps_between_checkpoints."
        )
    return Names(range(every, steps + 1, every), range(1, end))


class TrainingCheckpoints:
    """Making one, and each method but `report`, is a collective."""

    def __init__(self, context: RunContext, names: Names) -> None:
        self._context, self._names = context, names
        plan, notices = context.group.from_root(lambda: make_plan(context.settings, context.ranks), computes=True)
        context.warn_of(notices)
        self._placement = placement_for(context, plan, names)
        self._placement.prepare()

    def start(self) -> None:
        self._placement.clear_earlier()
        if self._context.is_root:
            from dlio_benchmark.workloads.checkpoint.report import outline_checkpoints

            outline_checkpoints(self._context, self._placement)

    def save_if_due(self, epoch: int, steps_done: int) -> bool:
        if self._context.settings.checkpoint.steps_between_checkpoints:
            is_due = steps_done in self._names.steps
        else:
            is_due = epoch in self._names.epochs and steps_done + 1 in self._names.steps
        if is_due:
            self._placement.save()
        return is_due

    def finish(self) -> None:
        self._placement.finish()

    def report(self, outcome: Outcome) -> None:
        """After the epochs are in the outcome, as each checkpoint is listed under its own."""
        from dlio_benchmark.workloads.checkpoint.report import report_checkpoints

        placement, names = self._placement, self._names
        if not placement.versions.count:
            return
        report_checkpoints(outcome, self._context.settings, placement, placement.folder.manifest(0))
        for number, (key, stats) in enumerate(placement.record.epoch_stats.items()):
            if epoch_stats := outcome.epoch_stats.get(str(names.epochs[number // len(names.steps)])):
                epoch_stats[key] = stats
