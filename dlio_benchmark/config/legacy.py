"""DLIO's keys that are not in the schema: other names for ours, and keys with nothing to do here."""

ALIASES = {
    "model.model_size": "model.model_size_bytes",
    "dataset.record_length": "dataset.record_length_bytes",
    "dataset.record_length_stdev": "dataset.record_length_bytes_stdev",
    "data_reader": "reader",
}

# Sent by mlpstorage, and with nothing to do here.
SILENT_KEYS = (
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
