"""MLPerf Storage's checkpointing rules, by id. `ok` is None where the facts to judge one were not given."""

from dataclasses import asdict, dataclass, replace

from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.schema import (
    ACCELERATOR_MEMORY_GB,
    CheckpointSettings,
    Model,
    Parallelism,
    Settings,
    Transformer,
    Workflow,
)
from dlio_benchmark.results.schema.checkpointing import Rule
from dlio_benchmark.trust.symptoms import CACHE_MARGIN
from dlio_benchmark.units import GIB, format_size
from dlio_benchmark.workloads.checkpoint.plan import Plan

RULE_COUNT = 10

# Keys that say where data and results go, or that other rules judge.
_FREE_KEYS = ("model.", "storage.", "output.", "checkpoint.checkpoint_folder", "checkpoint.num_", "checkpoint.mode")
_FREE_KEYS_OF_OURS = (
    "run.folder",
    "run.stall_timeout",
    "run.accelerator",
    "run.flush_command",
    "run.replace_unmarked",
    "run.label",
    "run.metrics_file",
    "run.repeat",
)


@dataclass(frozen=True)
class HostLoad:
    ranks: int
    checkpoint_bytes: int
    memory_bytes: int | None


@dataclass(frozen=True)
class Official:
    label: str
    ranks: int
    listed_size: str
    layers: int
    shape: Transformer
    ways: Parallelism

    @property
    def model(self) -> Model:
        return Model(type="transformer", num_layers=self.layers, transformer=self.shape, parallelism=self.ways)

    def matches(self, model: Model) -> bool:
        ours = replace(self.model, name=model.name, model_size_bytes=model.model_size_bytes)
        return replace(model, parallelism=replace(model.parallelism, data=None)) == ours

    def size_bytes(self, subset_ranks: int | None = None) -> int:
        """Of the whole checkpoint, or of what the first so many ranks write."""
        data_parallel = self.ranks // (self.ways.tensor * self.ways.pipeline)
        return Plan(self.model, min(subset_ranks or self.ranks, self.ranks), data_parallel).size_bytes


_OFFICIAL = (
    Official("8B", 8, "105 GB", 32, Transformer(128256, 4096, 14336, 32, 8), Parallelism(1, 1, None, 3)),
    Official("70B", 64, "912 GB", 80, Transformer(128256, 8192, 28672, 128, 8), Parallelism(8, 1, None, 3)),
    Official("405B", 512, "5.29 TB", 126, Transformer(128256, 16384, 53248, 128, 8), Parallelism(8, 32, None, 1)),
    Official("1T", 1024, "18 TB", 128, Transformer(128256, 25872, 98304, 192, 32), Parallelism(8, 64, None, 1)),
)


def official_model(model: Model) -> Official | None:
    return next((official for official in _OFFICIAL if official.matches(model)), None)


def official_named(label: str) -> Official | None:
    return next((official for official in _OFFICIAL if official.label.lower() == label.lower()), None)


def flush_required(hosts: list[HostLoad]) -> bool | None:
    """As MLPerf's validator judges it: by one checkpoint's bytes on each host, not by all ten."""
    if not hosts or any(host.memory_bytes is None for host in hosts):
        return None
    return any(host.checkpoint_bytes <= CACHE_MARGIN * (host.memory_bytes or 0) for host in hosts)


def check_rules(settings: Settings, plan: Plan, hosts: list[HostLoad], same_file_system: bool | None) -> list[Rule]:
    official, options = official_model(plan.model), settings.checkpoint
    counts = options.num_checkpoints_write, options.num_checkpoints_read
    counts_fit = set(counts) in ({RULE_COUNT}, {RULE_COUNT, 0})
    done = f"this run has {counts[0]} writes and {counts[1]} reads"
    fewest = min((host.ranks for host in hosts), default=None)
    changed = _changed_keys(settings, official)
    return [
        _cache_rule(hosts),
        Rule("4.3.2", options.fsync, f"Each write must end with fsync; it is {'on' if options.fsync else 'off'}."),
        _model_rule(plan, official),
        _accelerator_rule(plan, settings.run.accelerator),
        Rule(
            "4.3.5",
            not plan.subset or (official is _OFFICIAL[0] and plan.ranks == 8),
            f"Subset mode is only for 8B on 8 accelerators; this run is {'a' if plan.subset else 'no'} subset.",
        ),
        Rule(
            "4.4.2",
            None if same_file_system is None else not same_file_system,
            "Checkpoints and results must be on different file systems.",
        ),
        _rank_rule(plan, official),
        Rule(
            "4.6.2",
            None if fewest is None else fewest >= 4,
            "CLOSED needs at least 4 processes on each host; "
            + ("give --hosts to check." if fewest is None else f"the fewest here is {fewest}."),
        ),
        Rule(
            "4.6.3",
            not changed and counts_fit,
            "CLOSED may change only where the checkpoints go"
            + (f"; this run changes {', '.join(changed)}." if changed else "."),
        ),
        Rule(
            "4.6.4",
            plan.ranks % plan.model_parallel == 0,
            f"OPEN may use any multiple of {plan.model_parallel} processes (tensor x pipeline).",
        ),
        Rule("4.7.1", counts_fit, f"10 writes and then 10 reads, in one run or in two at most 30 s apart; {done}."),
    ]


def _changed_keys(settings: Settings, official: Official | None) -> list[str]:
    flow, options = Workflow(train=False, checkpoint=True), CheckpointSettings(time_between_checkpoints=5)
    listed, own = (flatten(asdict(each)) for each in (Settings("pytorch", flow, checkpoint=options), settings))
    changed = [key for key in listed if own[key] != listed[key] and not key.startswith(_FREE_KEYS + _FREE_KEYS_OF_OURS)]
    if official is None:
        changed.append("the model")
    if not settings.storage.back_end.keeps_data:
        changed.append("storage.storage_type")
    return changed


def _cache_rule(hosts: list[HostLoad]) -> Rule:
    rule = "Write more than 3 times each host's RAM, or clear the cache before reading"
    required = flush_required(hosts)
    if required is None:
        return Rule("4.3.1", None, f"{rule}; give --hosts and --host-memory to check.")
    worst = min(hosts, key=lambda host: host.checkpoint_bytes / (host.memory_bytes or 1))
    return Rule(
        "4.3.1",
        not required,
        f"{rule}. One checkpoint is {format_size(worst.checkpoint_bytes)} on a host with "
        f"{format_size(worst.memory_bytes or 0)}, so a flush is {'required' if required else 'not required'}.",
    )


def _model_rule(plan: Plan, official: Official | None) -> Rule:
    if not official or plan.scale != 1:
        why = "scaled" if official else "none of them"
        return Rule("4.3.3", False, f"The model must be 8B, 70B, 405B or 1T at full size; this one is {why}.")
    true_gib = official.size_bytes() / GIB
    message = f"The model is {official.label}. The rules' table lists {official.listed_size}"
    return Rule("4.3.3", True, f"{message}; the true size is {true_gib:,.0f} GiB.")


def _rank_rule(plan: Plan, official: Official | None) -> Rule:
    if not official:
        return Rule(
            "4.6.1", False, "CLOSED fixes the number of processes for each of its models; this is none of them."
        )
    message = f"CLOSED needs exactly {official.ranks} processes; this run has {plan.ranks}."
    return Rule("4.6.1", plan.ranks == official.ranks, message)


def _accelerator_rule(plan: Plan, accelerator: str | None) -> Rule:
    rule = "Accelerator memory times accelerator count must cover the checkpoint. This is not about host RAM"
    needed_gib = plan.size_bytes / GIB  # mlpstorage holds the accelerators' nominal GB against GiB
    fits = {name: memory * plan.ranks >= needed_gib for name, memory in ACCELERATOR_MEMORY_GB.items()}
    if accelerator:
        offered = f"{plan.ranks} x {ACCELERATOR_MEMORY_GB[accelerator]} GB ({accelerator})"
        return Rule("4.3.4", fits[accelerator], f"{rule}: {offered} against {needed_gib:,.1f} GiB.")
    enough = ", ".join(name for name in fits if fits[name]) or "no listed accelerator"
    verdict = all(fits.values()) if len(set(fits.values())) == 1 else None
    return Rule("4.3.4", verdict, f"{rule}: {needed_gib:,.1f} GiB fits on {plan.ranks} of {enough}.")
