"""Every key, with its type, range and default. The nesting here is the nesting in a workload file."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from dlio_benchmark.config.back_ends import BACK_ENDS, BUFFERED, BackEnd
from dlio_benchmark.config.fields import (
    FileName,
    Flag,
    OutputPath,
    Positive,
    Text,
    choice,
    command,
    flag,
    list_of,
    mapping,
    real,
    seconds,
    size,
    text,
    unless,
    whole,
    word,
)
from dlio_benchmark.config.training import (
    DatasetSettings,
    EvaluationSettings,
    ExcludedSteps,
    MetricSettings,
    ReaderSettings,
    TrainSettings,
)
from dlio_benchmark.units import GIB, KIB, MIB

MOST_CHAIN_LENGTH = 500  # a restart holds every file of the chain open

_pattern = choice(
    "scattered",
    "contiguous",
    "frozen_prefix",
    "moved",
    "all",
    range="contiguous",
    frozen="frozen_prefix",
    everything="all",
)


def _chunk_size(value: Any) -> int:
    if (size_bytes := size(32, GIB)(value)) % 8:
        raise ValueError("expected a multiple of 8 bytes")
    return size_bytes


@dataclass(frozen=True)
class IncrementalSettings:
    method: Annotated[str, choice("full", "basic", "list", "tree")] = "full"
    chunk_size: Annotated[int, _chunk_size] = 64 * KIB
    pattern: Annotated[str, _pattern] = "scattered"
    change_fraction: Annotated[float, real(0, 1)] = 0.1
    full_every: Annotated[int, whole(1, MOST_CHAIN_LENGTH)] = 10

    @property
    def is_on(self) -> bool:
        return self.method != "full"

    @property
    def changed_share(self) -> float:
        return 1.0 if self.pattern == "all" else self.change_fraction

    @property
    def stored_share(self) -> float:
        """What an increment should come to. It sizes space and memory; no figure comes from it."""
        return 0.0 if self.pattern == "moved" and self.method != "basic" else self.changed_share


@dataclass(frozen=True)
class TieringSettings:
    scratch_folder: Annotated[str, text] = ""
    mode: Annotated[str, choice("sync", "async")] = "async"
    scratch_versions: Annotated[int, whole(1, 1000)] = 2

    @property
    def is_on(self) -> bool:
        return bool(self.scratch_folder)


MAX_LAYERS = 10_000
MAX_EXPERTS = 100_000


@dataclass(frozen=True)
class TensorGroup:
    name: str  # in which {layer} and {expert} stand for numbers
    shape: tuple[int, ...]
    layers: tuple[int, ...] = ()
    experts: int = 0  # in each of those layers

    @property
    def tensor_count(self) -> int:
        return max(1, len(self.layers)) * max(1, self.experts)

    @property
    def parameters(self) -> int:
        return math.prod(self.shape) * self.tensor_count


def tensor_group(value: Any) -> TensorGroup:
    if not isinstance(value, dict) or not {"name", "shape"} <= value.keys() <= {"name", "shape", "layers", "experts"}:
        raise ValueError("each entry has a name and a shape, and may have layers and experts")
    shape, layers = list_of(whole(1, 2**40))(value["shape"]), list_of(whole(0, MAX_LAYERS))(value.get("layers", []))
    group = TensorGroup(text(value["name"]), shape or (1,), layers, whole(0, MAX_EXPERTS)(value.get("experts", 0)))
    if ("{layer}" in group.name, "{expert}" in group.name) != (bool(layers), bool(group.experts)):
        raise ValueError("a name has {layer} if and only if its entry has layers, and likewise {expert}")
    if group.parameters > 2**56:
        raise ValueError("an entry is absurdly large")
    return group


MAX_CHECKPOINTS = 100_000
MAX_RANKS = 1_000_000
DATATYPE_BYTES = {"int8": 1, "uint8": 1, "fp8": 1, "fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8}
ACCELERATOR_MEMORY_GB = {"a100": 80, "h100": 80, "b200": 180, "mi355": 288}

Ways = Annotated[int, whole(1, MAX_RANKS)]
Datatype = Annotated[
    str, choice(*DATATYPE_BYTES, float8="fp8", float16="fp16", bfloat16="bf16", float32="fp32", float64="fp64")
]
TensorSizes = Annotated[tuple[int, ...], list_of(whole(0))]
Iterations = Annotated[int, whole(1, 10_000)]
CheckpointCount = Annotated[int, unless(-1, 0, whole(0, MAX_CHECKPOINTS))]


def _scale(value: Any) -> float:
    share = real(1e-12)(value)
    if share > 1:
        raise ValueError(f"expected at most 1, the real size. For files {share:g} times smaller, write {1 / share:.6g}")
    return share


@dataclass(frozen=True)
class Workflow:
    generate_data: Flag = False
    train: Flag = True
    checkpoint: Flag = False
    evaluation: Flag = False


@dataclass(frozen=True)
class Parallelism:
    tensor: Ways = 1
    pipeline: Ways = 1
    data: Annotated[int | None, unless(-1, None, whole(1, MAX_RANKS))] = None
    zero_stage: Annotated[int, whole(0, 3)] = 0
    expert: Ways = 1


@dataclass(frozen=True)
class Transformer:
    vocab_size: Positive = 32000
    hidden_size: Positive = 2048
    ffn_hidden_size: Positive = 8192
    num_attention_heads: Positive = 32
    num_kv_heads: Positive = 8
    num_experts: Annotated[int, whole(0, MAX_EXPERTS)] = 0


@dataclass(frozen=True)
class Model:
    name: Text = "default"
    type: Annotated[str, lambda value: text(value).lower()] = ""
    model_size_bytes: Annotated[int, size(0)] = 10 * KIB
    num_layers: Annotated[int, unless(-1, 0, whole(0, MAX_LAYERS))] = 0
    model_datatype: Datatype = "fp16"
    optimizer_datatype: Datatype = "fp32"
    optimization_groups: TensorSizes = ()
    layer_parameters: TensorSizes = ()
    parallelism: Parallelism = field(default_factory=Parallelism)
    transformer: Transformer = field(default_factory=Transformer)
    tensors: Annotated[tuple[TensorGroup, ...], list_of(tensor_group)] = ()

    @property
    def is_beyond_dlio(self) -> bool:
        """Whether DLIO's formulas cannot size it."""
        return bool(self.tensors or self.transformer.num_experts)


@dataclass(frozen=True)
class CheckpointSettings:
    checkpoint_folder: Text = "./checkpoints/"
    num_checkpoints_write: CheckpointCount = 0
    num_checkpoints_read: CheckpointCount = 0
    time_between_checkpoints: Annotated[float, unless(-1, 1.0, seconds())] = 1.0
    fsync: Flag = True
    mode: Annotated[str, choice("default", "subset")] = "default"
    recovery_rank_shift: Annotated[bool | None, flag] = None
    checkpoint_after_epoch: Positive = 1
    epochs_between_checkpoints: Positive = 1
    steps_between_checkpoints: Annotated[int | None, unless(-1, None, whole(1))] = None


@dataclass(frozen=True)
class StorageSettings:
    storage_type: Annotated[str, choice(*BACK_ENDS)] = BUFFERED
    storage_root: Text = "./"
    s3_force_path_style: Annotated[bool | None, flag] = None
    endpoint_uris: Annotated[tuple[str, ...], list_of(text)] = ()
    storage_options: Annotated[dict[str, Any], mapping] = field(default_factory=dict)

    @property
    def back_end(self) -> BackEnd:
        return BACK_ENDS[self.storage_type]


@dataclass(frozen=True)
class RunSettings:
    scale: Annotated[float, _scale] = 1.0
    keep_checkpoints: Annotated[int | None, whole(1)] = None
    replace_unmarked: Flag = False
    stall_timeout: Annotated[float, seconds(0.1)] = 300.0
    accelerator: Annotated[str | None, choice(*ACCELERATOR_MEMORY_GB)] = None
    flush_command: Annotated[str, command] = ""
    repeat: Annotated[int, whole(1, 1000)] = 1
    label: Text = ""
    model_from: Text = ""
    engine: Annotated[str, choice("stream", "torch", "dcp", "safetensors")] = "stream"
    engine_async: Flag = False
    restore: Annotated[str, choice("own", "restart", "serve")] = "own"
    restore_access: Annotated[str, choice("read", "mmap")] = "read"
    duration: Annotated[float | None, seconds(0.001)] = None
    metrics_file: OutputPath = ""
    probes: Annotated[tuple[str, ...], list_of(text)] = ()
    folder: Text = "probes"
    training_ranks: Annotated[int | None, whole(1, MAX_RANKS)] = None

    @property
    def by_library(self) -> bool:
        """Whether a real library writes the checkpoints, and not the streaming writer."""
        return self.engine != RunSettings.engine

    @property
    def restores_replicas(self) -> bool:
        """Whether a rank reads what it needs, and not only what one rank wrote."""
        return self.restore != RunSettings.restore

    @property
    def maps_files(self) -> bool:
        return self.restore_access == "mmap"


@dataclass(frozen=True)
class StreamingSettings:
    chunk_size: Annotated[int | None, size(4 * KIB, GIB)] = None
    threads: Annotated[int | None, whole(1, 256)] = None
    memory_limit: Annotated[int, size(4 * KIB)] = 64 * MIB
    verify: Annotated[str, choice("sampled", "full", "none", false="none", off="none")] = "sampled"
    write_behind: Flag = True


@dataclass(frozen=True)
class PayloadSettings:
    compress_ratio: Annotated[float, real(1, 10)] = 1.0
    dedup_ratio: Annotated[float, real(1, 1000)] = 1.0


@dataclass(frozen=True)
class BandwidthSettings:
    name: Annotated[str, word] = "bandwidth"
    file_name: FileName = ""
    write: Flag = True
    read: Flag = True
    prepare: Flag = False
    block_size: Annotated[int, size(1)] = GIB
    transfer_size: Annotated[int, size(1, GIB)] = MIB
    segments: Positive = 1
    file_per_process: Flag = True
    random: Flag = False
    fsync: Flag = True
    fsync_each_write: Flag = False
    direct: Flag = False
    queue_depth: Annotated[int, whole(1, 1024)] = 1
    queue_batch: Annotated[int | None, whole(1, 1024)] = None
    iterations: Iterations = 1
    rank_shift: Annotated[bool | None, flag] = None
    hosts_away: Ways = 1
    shuffle_readers: Flag = False
    deadline: Annotated[float, seconds()] = 0.0
    wear_out: Flag = False
    status_file: OutputPath = ""
    rank_file: OutputPath = ""
    delay: Annotated[float, seconds()] = 0.0
    time_limit: Annotated[float, seconds()] = 0.0
    overwrite: Flag = False
    barriers: Flag = False
    background_writes: Flag = False
    check_write: Flag = False
    keep_files: Flag = False


@dataclass(frozen=True)
class MetadataSettings:
    name: Annotated[str, word] = "metadata"
    items: Annotated[int, whole(1, 10**12)] = 10_000
    files: Flag = True
    directories: Flag = True
    create: Flag = True
    stat: Flag = True
    read: Flag = True
    list: Flag = True
    remove: Flag = True
    directory_per_rank: Flag = False
    depth: Annotated[int, whole(0, 100)] = 0
    branching: Annotated[int, whole(1, 10**6)] = 1
    trees: Annotated[int, whole(1, 10**7)] = 1
    write_size: Annotated[int, size(0, 64 * MIB)] = 0
    read_size: Annotated[int, size(0, 64 * MIB)] = 0
    fsync: Flag = True
    rank_shift: Annotated[bool | None, flag] = None
    stride: Annotated[int, whole(0, MAX_RANKS)] = 0
    stride_by_host: Flag = False
    leaves_only: Flag = False
    random_stat: Flag = False
    sync: Flag = False
    deadline: Annotated[float, seconds()] = 0.0
    status_file: OutputPath = ""
    rank_file: OutputPath = ""
    delay: Annotated[float, seconds()] = 0.0
    iterations: Iterations = 1


@dataclass(frozen=True)
class Output:
    folder: OutputPath = ""
    log_file: FileName = "dlio.log"
    metric: ExcludedSteps = field(default_factory=ExcludedSteps)


@dataclass(frozen=True)
class Settings:
    framework: Annotated[str, choice("pytorch", "tensorflow")] = "tensorflow"
    workflow: Workflow = field(default_factory=Workflow)
    model: Model = field(default_factory=Model)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    reader: ReaderSettings = field(default_factory=ReaderSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    metric: MetricSettings = field(default_factory=MetricSettings)
    storage: StorageSettings = field(default_factory=StorageSettings)
    run: RunSettings = field(default_factory=RunSettings)
    streaming: StreamingSettings = field(default_factory=StreamingSettings)
    payload: PayloadSettings = field(default_factory=PayloadSettings)
    incremental: IncrementalSettings = field(default_factory=IncrementalSettings)
    tiering: TieringSettings = field(default_factory=TieringSettings)
    bandwidth: BandwidthSettings = field(default_factory=BandwidthSettings)
    metadata: MetadataSettings = field(default_factory=MetadataSettings)
    output: Output = field(default_factory=Output)

    @property
    def checkpoints_are_plain(self) -> bool:
        """Whether they are MLPerf's: whole, and written straight to their folder."""
        return not self.incremental.is_on and not self.tiering.is_on
