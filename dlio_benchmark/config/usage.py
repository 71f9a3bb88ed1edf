"""Which keys a run uses. A setting is obeyed or named, and never dropped in silence."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from dlio_benchmark.config.legacy import (
    IGNORED_KEYS,
    IGNORED_OPTIONS,
    OBEYED_OPTIONS,
    SECTION,
    SILENT_OPTIONS,
    modern_key,
)
from dlio_benchmark.config.load import closest, flatten, known_keys
from dlio_benchmark.config.schema import (
    BandwidthSettings,
    MetadataSettings,
    Settings,
    StorageSettings,
    Transformer,
    Workflow,
)
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice

_RUN_FOLDER, _ROOT, _SCRATCH = "run.folder", "storage.storage_root", "tiering.scratch_folder"


def folders_in_use(settings: Settings, has_probes: bool) -> dict[str, str]:
    """By their keys."""
    if has_probes:
        return {_RUN_FOLDER: settings.run.folder}
    folders = {}
    if settings.workflow.train or settings.workflow.generate_data:
        folders["dataset.data_folder"] = settings.dataset.data_folder
    if settings.workflow.checkpoint:
        folders["checkpoint.checkpoint_folder"] = settings.checkpoint.checkpoint_folder
    return folders


def with_run_folder(
    workload: dict[str, Any], given: Collection[str], settings: Settings, has_probes: bool
) -> dict[str, Any]:
    """The user's `run.folder` takes the place of each of DLIO's folders that the user did not give."""
    if _RUN_FOLDER in given:
        for key in folders_in_use(settings, has_probes):
            if key not in given:
                section, name = key.split(".")
                workload = workload | {section: (workload.get(section) or {}) | {name: settings.run.folder}}
    return workload


def check_empty_folders(given: Mapping[str, Any], settings: Settings, has_probes: bool) -> list[Notice]:
    """Such a value often comes from a shell variable that was not set. Under a storage root, it names the root."""
    empty = [key for key, value in given.items() if not str(value).strip()]
    folders = folders_in_use(settings, has_probes)
    if settings.storage.storage_root in ("", StorageSettings.storage_root):
        keys = [_RUN_FOLDER, *folders]
        if any("://" not in folder and not folder.startswith(("/", "~")) for folder in folders.values()):
            keys.append(_ROOT)
        for key in keys:
            if key in empty:
                raise InputError(
                    f"{key} is empty, perhaps as a shell variable was not set. "
                    f"Give the folder to measure, or write {key}=. for the working directory."
                )
    return [Notice("empty_folder", f"{_SCRATCH} is empty, so there is no scratch tier.")] if _SCRATCH in empty else []


def uses_root(settings: Settings, has_probes: bool) -> bool:
    """mlpstorage gives the root, and also a folder that starts with it."""
    root = settings.storage.storage_root.removeprefix("file://")
    if settings.storage.back_end.is_object_store or root == StorageSettings.storage_root:
        return True
    paths = [PurePath(folder.removeprefix("file://")) for folder in folders_in_use(settings, has_probes).values()]
    return any(not path.is_absolute() or path.is_relative_to(root) for path in paths)


Probes = Sequence[BandwidthSettings | MetadataSettings]

_CHECKPOINT_KEYS = """model checkpoint incremental tiering run.keep_checkpoints run.replace_unmarked run.model_from
    run.engine run.engine_async"""
_BENCHMARK_KEYS = """checkpoint.num_checkpoints_write checkpoint.num_checkpoints_read
    checkpoint.time_between_checkpoints checkpoint.recovery_rank_shift run.accelerator"""
_SCHEDULE_KEYS = "checkpoint.checkpoint_after_epoch checkpoint.epochs_between_checkpoints"
_TRAINING_KEYS = """reader train evaluation metric output.metric workflow.evaluation dataset.keep_files
    checkpoint.steps_between_checkpoints"""
_SHAPE_KEYS = "model.num_layers model.layer_parameters model.optimization_groups model.transformer model.tensors"
_DESCRIPTIVE_KEYS = ("model.name", "framework", "reader.data_loader")  # recorded, and used to name the workload


class _Rule(NamedTuple):
    keys: str  # and sections, apart by white space
    is_used: object
    reason: str


def unused_key_notices(given: Iterable[str], settings: Settings, probes: Probes) -> list[Notice]:
    """One for each reason. `given` are the dotted keys that the user set, in a file or on the command line."""
    rules, by_reason = list(_rules(settings, probes)), dict[str, list[str]]()
    for key in map(modern_key, given):
        if _is_known(key) and key not in _DESCRIPTIVE_KEYS:
            broken = (rule for rule in rules if not rule.is_used and _is_among(key, rule.keys.split()))
            if rule := next(broken, None):
                by_reason.setdefault(rule.reason, []).append(key)
    return [
        Notice("ignored_key", f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}.")
        for reason, keys in by_reason.items()
    ]


def _rules(settings: Settings, probes: Probes) -> Iterator[_Rule]:
    """The first that a key breaks gives its reason."""
    workflow = Workflow(train=False) if probes else settings.workflow
    trains, saves, has_dataset = workflow.train, workflow.checkpoint, workflow.train or workflow.generate_data
    has_bandwidth = any(isinstance(probe, BandwidthSettings) for probe in probes)
    has_metadata = any(isinstance(probe, MetadataSettings) for probe in probes)
    is_s3, measures = settings.storage.back_end.is_object_store, probes or trains or saves
    folders = folders_in_use(settings, bool(probes))
    own_folder = " and ".join(folders) or "no folder"
    yield _Rule("run.folder", settings.run.folder in folders.values(), f"this run works in {own_folder}")
    yield _Rule("checkpoint.checkpoint_folder", saves, f"this run takes no checkpoints, and works in {own_folder}")
    yield _Rule("dataset.data_folder", has_dataset, f"this run has no dataset, and works in {own_folder}")
    yield _Rule("workflow", not probes, "probes take the place of the workflow")
    yield _Rule("bandwidth", has_bandwidth, "this run has no bandwidth probe")
    yield _Rule("metadata", has_metadata, "this run has no metadata probe")
    yield _Rule("run.training_ranks", probes, "it is for probes")
    yield _Rule(_CHECKPOINT_KEYS, saves, "this run takes no checkpoints")
    yield _Rule("dataset", has_dataset, "this run has no dataset")
    yield _Rule("reader.write_threads", workflow.generate_data, "this run generates no data")
    training_keys = _TRAINING_KEYS.split()
    if workflow.generate_data:  # which uses one key of the reader's
        training_keys[:1] = [key for key in known_keys() if key.startswith("reader.") and key != "reader.write_threads"]
    yield _Rule(f"{' '.join(training_keys)} {_SCHEDULE_KEYS}", trains, "this run does not train")
    yield _Rule(_BENCHMARK_KEYS, saves and not trains, "it is for checkpoints without training")
    yield _Rule(_SCHEDULE_KEYS, not settings.checkpoint.steps_between_checkpoints, "checkpoints go by steps")
    yield _Rule("evaluation reader.batch_size_eval", workflow.evaluation, "workflow.evaluation is off")
    yield _Rule("dataset.parquet", settings.dataset.format == "parquet", "the format is not parquet")
    yield _Rule(_SHAPE_KEYS, not settings.run.model_from, "run.model_from gives the model's shape")
    yield _Rule("model.model_size_bytes", settings.model.type != "transformer", "a transformer's shape gives its size")
    model = settings.model
    has_tensors = model.num_layers or model.layer_parameters or model.optimization_groups or model.tensors
    tensor_keys = "model.transformer model.model_datatype model.optimizer_datatype"
    yield _Rule(tensor_keys, has_tensors, "the model has no layers")
    shifts = any(probe.rank_shift is not False for probe in probes)
    yield _Rule("bandwidth.hosts_away bandwidth.shuffle_readers", shifts, "bandwidth.rank_shift is off")
    has_deadline = any(probe.deadline for probe in probes)
    yield _Rule("bandwidth.wear_out", has_deadline, "there is no deadline")
    yield _Rule("incremental", settings.incremental.is_on, "incremental.method is full")
    yield _Rule("tiering.mode tiering.scratch_versions", settings.tiering.is_on, "there is no tiering.scratch_folder")
    yield _Rule("run.duration run.flush_command streaming.verify", measures, "this run only generates data")
    yield _Rule("payload", probes or saves or workflow.generate_data, "this run writes no data")
    yield _Rule("streaming.chunk_size", not probes, "a probe has its own transfer size")
    only_metadata_keys = "streaming.threads streaming.memory_limit streaming.write_behind run.flush_command"
    yield _Rule(only_metadata_keys, has_bandwidth or not probes, "the metadata probe does not use it")
    yield _Rule("streaming.threads", not trains or saves or workflow.generate_data, "reader.read_threads sets that")
    s3_keys = f"storage.endpoint_uris storage.s3_force_path_style {' '.join(_option_keys(OBEYED_OPTIONS))}"
    yield _Rule(s3_keys, is_s3, "storage.storage_type is not s3")
    yield from _rules_within_a_workload(settings, workflow, probes)


def _rules_within_a_workload(settings: Settings, workflow: Workflow, probes: Probes) -> Iterator[_Rule]:
    """For keys that the workload has, but that another setting leaves with nothing to do."""
    bandwidth = [probe for probe in probes if isinstance(probe, BandwidthSettings)]
    metadata = [probe for probe in probes if isinstance(probe, MetadataSettings)]
    storage, loads = settings.storage, workflow.checkpoint and settings.checkpoint.num_checkpoints_read
    reads = workflow.train or loads or any(probe.read or probe.check_write for probe in bandwidth)
    read_keys = "checkpoint.recovery_rank_shift bandwidth.rank_shift run.flush_command"
    yield _Rule(read_keys, reads, "this run reads nothing")
    yield _Rule("run.restore run.restore_access", loads and not workflow.train, "this run reads no checkpoint")
    yield _Rule("streaming.verify", reads or any(probe.read for probe in metadata), "this run reads nothing")
    yield _Rule("storage.storage_root", uses_root(settings, bool(probes)), "the folder is an absolute path")
    is_buffered = storage.back_end.is_buffered or settings.tiering.is_on
    yield _Rule("streaming.write_behind", is_buffered, f"{storage.storage_type} does not write through the page cache")
    yield _Rule("dataset.record_length_bytes", not settings.dataset.record_dims, "dataset.record_dims gives the size")
    is_synthetic = not settings.dataset.format_entry.holds_samples or settings.reader.data_loader == "synthetic"
    yield _Rule("reader.odirect reader.transfer_size", not is_synthetic, "synthetic data is not read")
    queues = [probe.queue_depth > 1 for probe in bandwidth]
    yield _Rule("bandwidth.queue_batch", any(queues), "bandwidth.queue_depth is 1")
    yield _Rule("streaming.threads", not (queues and all(queues)), "bandwidth.queue_depth sets the transfers in flight")
    yield _Rule("metadata.random_stat", any(probe.stat for probe in metadata), "metadata.stat is off")
    yield _Rule("metadata.read_size", any(probe.read for probe in metadata), "metadata.read is off")
    yield _Rule("metadata.branching", any(probe.depth for probe in metadata), "metadata.depth is 0")


def model_type_notices(settings: Settings, has_probes: bool) -> list[Notice]:
    """Any word is a valid type, so a slip of the hand would change the checkpoint's files in silence."""
    model = settings.model
    if has_probes or not settings.workflow.checkpoint or model.type in ("", "transformer"):
        return []
    if model.transformer == Transformer() and not closest(model.type, ["transformer"]):
        return []
    message = f"model.type is {model.type!r:.50}, not 'transformer', so each rank that writes adds one more file."
    return [Notice("model_type", message)]


def _option_keys(names: Iterable[str]) -> list[str]:
    return [f"{SECTION}.{name}" for name in names]


def _is_known(key: str) -> bool:
    """Others are named when the settings are loaded."""
    return any(key.startswith(f"{known}.") or key == known for known, kind in known_keys().items() if _is_leaf(kind))


def _is_leaf(member: object) -> bool:
    return not isinstance(member, type)


def _is_among(key: str, others: list[str]) -> bool:
    is_the_switch = key == "incremental.method" and others == ["incremental"]
    return not is_the_switch and any(f"{key}.".startswith(f"{other}.") for other in others)


def storage_option_notices(raw: Mapping[str, Any], settings: Settings) -> list[Notice]:
    """With S3, a mistake that would send the requests elsewhere is refused."""
    options, notices = settings.storage.storage_options, []
    is_s3, obeyed = settings.storage.back_end.is_object_store, _option_keys(OBEYED_OPTIONS)
    if is_s3 and str(options.get("uri_scheme") or "s3").lower() != "s3":
        raise InputError(f"{SECTION}.uri_scheme names a store that does not speak S3. Only s3 is supported.")
    for key, value in flatten(raw).items() if is_s3 else ():
        name = key.rpartition(".")[2].lower()
        if key in obeyed or key in known_keys() or modern_key(key) in known_keys() or name in IGNORED_OPTIONS:
            continue
        is_under_storage = key.startswith("storage.")
        looks_like_address = re.search("url|host", name) or re.match("(?i)https?://", str(value))
        meant = closest(name, OBEYED_OPTIONS) if is_under_storage else None
        if meant or (key not in IGNORED_KEYS and "endpoint" in name) or (is_under_storage and looks_like_address):
            raise InputError(f"{key} is not a known key. Did you mean {SECTION}.{meant or 'endpoint_url'}?")
    for name in options:
        if name in IGNORED_OPTIONS:
            notices.append(Notice("ignored_key", f"{SECTION}.{name} has no effect: {IGNORED_OPTIONS[name]}."))
        elif name not in (*OBEYED_OPTIONS, *SILENT_OPTIONS):
            notices.append(Notice("unknown_key", f"{SECTION}.{name} is not a known key, and has no effect."))
    return notices
