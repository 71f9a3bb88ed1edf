"""DLIO's keys that are not in the schema: other names for ours, keys with no effect here, and storage options."""

from collections.abc import Mapping
from typing import Any

from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice

ALIASES = {
    "model.model_size": "model.model_size_bytes",
    "dataset.record_length": "dataset.record_length_bytes",
    "dataset.record_length_stdev": "dataset.record_length_bytes_stdev",
    "data_reader": "reader",
}

# Up to DLIO 2.0, the model was described under `checkpoint`.
_MOVED_KEYS = {
    "model_size": "model_size_bytes",
    "num_layers": "num_layers",
    "layer_parameters": "layer_parameters",
    "optimization_groups": "optimization_groups",
    "tensor_parallelism": "parallelism.tensor",
    "pipeline_parallelism": "parallelism.pipeline",
}

_TYPES_BY_SCHEME = {"s3": "s3", "file": "local_fs", "direct": "direct_fs"}

# Sent by mlpstorage, and with nothing to do here.
SILENT_KEYS = (
    "dataset.num_files_generated",
    "dataset.skip_listing",
    "dataset.listing_validation_interval",
    "dataset.record_length_bytes_resize",
    "dataset.parquet.read_mode",
    "dataset.parquet.use_s3dlio_gen",
    "reader.computation_threads",
    "reader.dont_use_mmap",
    "reader.multiprocessing_context",
    "reader.shuffle_size",
)

# DLIO's keys that have no effect here, each with the reason.
IGNORED_KEYS = {
    "checkpoint.rank_sync": "a checkpoint always lasts until the slowest rank is done",
    "checkpoint.type": "the model's parallelism decides which ranks write",
    "checkpoint.randomize_tensor": "the data is always random; see payload.compress_ratio",
    "checkpoint.checkpoint_mechanism_classname": "plug-ins are not loaded",
    "checkpoint.ksm": "no tensors are held in memory",
    "storage.storage_library": "the back end follows from storage.storage_type",
    "storage.post_generation_settle_seconds": "every write is complete when its phase ends",
    **dict.fromkeys(
        ("storage.load_balance_strategy", "storage.use_mpi_endpoint_distribution"),
        "endpoints are dealt to ranks in turn",
    ),
    **dict.fromkeys(("workflow.debug", "logging"), "the log has one level"),
    **dict.fromkeys(("reader.data_loader_root", "reader.storage_library"), "the data is in dataset.data_folder"),
    "reader.checkpoint_folder": "checkpoints go to checkpoint.checkpoint_folder",
    "reader.shuffle": "reader.file_shuffle and reader.sample_shuffle decide the order",
    "reader.seed": "the seed is train.seed",
    "workflow.profiling": "no profiler is started",
    "profiling": "no profiler is started",
    **dict.fromkeys(
        ("dataset.data_gen_method", "dataset.generation_buffer_size", "generator"), "there is one generator"
    ),
    **dict.fromkeys(
        (
            "dataset.compression_level",
            "dataset.enable_chunking",
            "dataset.chunk_size",
            "dataset.hdf5",
            "dataset.record_element_bytes",
            "dataset.parquet.partition_by",
            "dataset.parquet.generation_batch_size",
        ),
        "each format has one layout",
    ),
    **dict.fromkeys(
        (
            "dataset.record_length_resize",
            "reader.file_access",
            "reader.read_type",
            "reader.pin_memory",
            "reader.transformed_record_dims",
            "reader.transformed_record_element_type",
        ),
        "samples are streamed, and neither decoded nor kept",
    ),
    **dict.fromkeys(
        ("reader.reader_classname", "reader.data_loader_classname", "reader.data_loader_sampler"),
        "plug-ins are not loaded",
    ),
}

SECTION = "storage.storage_options"

OBEYED_OPTIONS = (
    "endpoint_url",
    "region",
    "s3_region",
    "ca_bundle",
    "s3_force_path_style",
    "access_key_id",
    "secret_access_key",
    "session_token",
)
SILENT_OPTIONS = ("storage_library", "uri_scheme")  # mlpstorage sends them
IGNORED_OPTIONS = {
    "s3_max_attempts": "the benchmark has its own rule for retries",
    "prefetch_workers": "reader.read_threads sets the requests in flight",
    "prefetch_window": "reader.prefetch_size sets how far the readers go ahead",
    "secure": "the endpoint's scheme decides whether TLS is used",
}
PUBLIC_OPTIONS = {*OBEYED_OPTIONS, *SILENT_OPTIONS, *IGNORED_OPTIONS} - {
    "access_key_id",
    "secret_access_key",
    "session_token",
}


def modernised(workload: Mapping[str, Any]) -> tuple[dict[str, Any], list[Notice]]:
    """A copy in today's layout: the model is a section, and holds what older files had under `checkpoint`."""
    modern, notices = dict(workload), list[Notice]()
    if isinstance(modern.get("model"), str | int | float):
        modern["model"] = {"name": modern["model"]}
    checkpoint, model = modern.get("checkpoint"), modern.get("model") or {}
    if not (isinstance(checkpoint, Mapping) and isinstance(model, Mapping) and _MOVED_KEYS.keys() & checkpoint.keys()):
        return modern, notices
    modern["checkpoint"] = {name: value for name, value in checkpoint.items() if name not in _MOVED_KEYS}
    modern["model"] = model = dict(model)
    for old in (name for name in _MOVED_KEYS if name in checkpoint):
        section, _, name = _MOVED_KEYS[old].rpartition(".")
        place = model
        if section and isinstance(model.setdefault(section, {}), Mapping):
            place = model[section] = dict(model[section])
        if name in place or old in place:
            notices.append(Notice("ignored_key", f"checkpoint.{old} has no effect: model.{_MOVED_KEYS[old]} is given."))
        else:
            place[name] = checkpoint[old]
    return modern, notices


def with_plain_storage_type(workload: Mapping[str, Any]) -> Mapping[str, Any]:
    """`storage_type: s3dlio` leaves the kind of storage to the scheme of its root."""
    storage = workload.get("storage")
    if not isinstance(storage, Mapping) or str(storage.get("storage_type")).strip().lower() != "s3dlio":
        return workload
    root = str(storage.get("storage_root") or "./")
    scheme, is_url, path = root.partition("://")
    if not is_url:
        scheme, path = "s3" if "'s3://" in repr(workload) else "file" if root.startswith(("/", ".", "~")) else "", root
    if scheme not in _TYPES_BY_SCHEME:
        raise InputError("with storage_type s3dlio, storage.storage_root must start with s3://, file:// or direct://.")
    own = {"storage_type": _TYPES_BY_SCHEME[scheme], "storage_root": root if scheme == "s3" else path}
    return {**workload, "storage": {**storage, **own}}


def modern_key(key: str) -> str:
    """Today's name for a dotted key."""
    section, _, name = key.partition(".")
    if section == "checkpoint" and name in _MOVED_KEYS:
        return f"model.{_MOVED_KEYS[name]}"
    return ALIASES.get(key) or (f"{ALIASES[section]}.{name}" if section in ALIASES else key)


def with_modern_keys(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """So that a file's old name and an override's new one are the same key. Where a file has both, both stay."""
    renamed = {}
    for name, value in tree.items():
        modern = ALIASES.get(f"{prefix}{name}", f"{prefix}{name}").removeprefix(prefix)
        own = name if modern in tree else modern
        renamed[own] = with_modern_keys(value, f"{prefix}{own}.") if isinstance(value, Mapping) else value
    return renamed
