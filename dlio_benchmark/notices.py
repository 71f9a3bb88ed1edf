"""Warnings: where a figure may mislead, the result says so, with a stable code and a remedy."""

from collections.abc import Mapping
from dataclasses import dataclass, field

DIAGNOSE = "To find the cause, run dlio diagnose."  # a result gives the whole command

REMEDIES = {
    "unknown_key": "Remove it, or correct its name.",
    "model_type": "For a transformer, write model.type=transformer.",
    "ignored_key": "Remove it to silence this warning.",
    "empty_folder": "Give a folder, or leave the key out.",
    "endpoints_disagree": "Unset the one that is not meant.",
    "generated_otherwise": "Give the same settings to silence this warning.",
    "same_data": "Leave out -E, or bandwidth.overwrite, to write new files with new data.",
    "scaled": "Leave run.scale at 1 for a figure that can be compared with full-size runs.",
    "subset": "Compare it only with other subset runs of the same shape.",
    "data_parallelism_raised": "Run on the model's full rank count for MLPerf's layout.",
    "queue_by_threads": "Use bandwidth.direct=true on a file system, where io_uring or Linux AIO is allowed.",
    "threads_reduced": "Raise streaming.memory_limit, or lower streaming.chunk_size.",
    "not_direct": "Use the bandwidth probe to measure direct I/O.",
    "sequential_writes": "Use more ranks on each host to keep more writes in flight.",
    "discard": "Use another storage.storage_type to measure storage.",
    "reducible_payload": "Leave both payload ratios at 1 to measure the storage without data reduction.",
    "fsync_off": "Turn fsync on to measure durable writes.",
    "cached_reads": "Use storage.storage_type=direct_fs, read on another host, or use a folder that is not on tmpfs.",
    "cache_unknown": "Use storage.storage_type=direct_fs.",
    "hidden_cache": "Read each file once and on another host, empty that cache with run.flush_command, or add data.",
    "held_back": "Mount it so that fsync reaches the storage, or turn the client's write cache off.",
    "holes": "Write the whole file first, or let the benchmark write it.",
    "in_memory": "Use a folder on the storage that you want to measure.",
    "unwitnessed": "Use two or more hosts that share the folder and read each file once, or ask the storage system.",
    "other_cpu_load": "Stop the other work on that host, unless it is the file system's own client.",
    "other_traffic": "Stop the other I/O on that host. If it is the client's own read-ahead, use two or more hosts.",
    "io_uncounted": "Use many more files, so that each reader thread goes through several in the counted steps.",
    "slow_barrier": "The storage is not the cause: check the network between the hosts, and their CPUs.",
    "small_data": "Use more data per host, or flush every cache between writing and reading.",
    "shared_file_system": "Put the results on another file system, with hydra.run.dir.",
    "rate_step": DIAGNOSE,
    "collapse": "Take the sustained rate.",
    "idle": "Soak one operation with no pause, as with checkpoint.time_between_checkpoints=0.",
    "deadline": "Raise the deadline, or leave it out.",
    "bound_to_core": "Launch with --bind-to none, or with srun --cpu-bind=none.",
    "partial": "Its figures were not checked against the hosts' counters. Use a finished run for a verdict.",
    "probe_left_out": "Use storage that takes writes at any offset to measure it.",
    "engine": "Run the same with run.engine=stream, and see both in dlio report.",
    "extrapolated": "Measure at full size, on all the hosts, for a figure to rely on.",
    "doubtful_measurement": "Measure again, until the run's trust is proved.",
    "client_cpu": "Use more ranks, cores or hosts, and launch with --bind-to none.",
    "slow_host": DIAGNOSE,
    "unverified": "Write the data with this tool, and leave verification on.",
    "rank_shift_impossible": "Use two or more hosts that all see the same folder.",
    "cached_metadata": "Use two or more hosts, with metadata.rank_shift or a stride (-N) that reaches another.",
    "room_unknown": "If the client keeps whole files in a local cache, make sure that they fit there.",
    "few_ranks": "Use at least a quarter as many ranks as the training job will.",
    "foreign_files": "Remove them yourself when they are no longer needed.",
    "mixed_checkpoints": "Write all the checkpoints in one run, into an empty folder.",
    "few_steps": "Use more files, or smaller batches.",
    "no_compute": "Set train.computation_time, or evaluation.eval_time.",
    "retries": "Check the store's load and its log, or use fewer threads.",
    "nominal_bandwidth": "DLIO's MiB/s counts the nominal size, so take the measured MiB/s.",
    "incremental": "Compare the blocked and restart times, not the rates, with those of full checkpoints.",
    "tiered": "Take the drain's rate for the storage, and the blocked time for training.",
    "drain_behind": "Checkpoint less often, use increments, or make the checkpoint folder faster.",
    "scratch_not_apart": "Put tiering.scratch_folder on tmpfs or on a local drive.",
    "scratch_reads": "For the checkpoint folder's read rate, read in a later job with an empty scratch folder.",
    "restart_skipped": "Expect this after a crash; write the checkpoints again for the newest.",
    "rank_shift_uneven": "Put at most half of the ranks on any one host.",
}


@dataclass(frozen=True)
class Notice:
    code: str
    finding: str
    remedy: str = ""  # where the code's usual one does not fit
    figures: Mapping[str, float] = field(default_factory=dict, compare=False)  # that the finding rests on

    @property
    def message(self) -> str:
        return f"{self.finding} {self.remedy or REMEDIES[self.code]}"

    def __str__(self) -> str:
        return f"warning [{self.code}]: {self.message}"

    def as_json(self) -> dict[str, str]:
        return {"code": self.code, "message": self.message}
