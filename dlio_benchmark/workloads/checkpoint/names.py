"""The names of a run's checkpoints, in order. They are worked out and not listed, since a soak's have no set end."""

from dataclasses import dataclass

from dlio_benchmark.workloads.checkpoint.plan import checkpoint_name, checkpoint_order

ENDLESS = 2**31 - 1  # more epochs or steps than any soak takes


@dataclass(frozen=True)
class Names:
    """One checkpoint at each of these steps, in each of these epochs."""

    steps: range
    epochs: range = range(1, 2)

    def __len__(self) -> int:
        return len(self.steps) * len(self.epochs)

    def __getitem__(self, number: int) -> str:
        epoch, step = divmod(number, len(self.steps))
        return checkpoint_name(self.steps[step], self.epochs[epoch])

    def number_of(self, name: str) -> int:
        epoch, step = checkpoint_order(name) or (0, 0)
        return self.epochs.index(epoch) * len(self.steps) + self.steps.index(step)

    def __contains__(self, name: str) -> bool:
        order = checkpoint_order(name)
        return bool(
            order and order[0] in self.epochs and order[1] in self.steps and name == checkpoint_name(order[1], order[0])
        )

    @property
    def is_endless(self) -> bool:
        return ENDLESS in (self.steps.stop, self.epochs.stop)
