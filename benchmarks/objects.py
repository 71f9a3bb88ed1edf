"""Upload and download against one MinIO on loopback, with 8 requests of 16 MiB in flight for every contender."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import MPIRUN, OURS, Bench, Figures, overrides, peer, run, scratch, summary_of
from dlio_benchmark.units import GIB, MIB
from tests.object_store import KEY, MINIO, SECRET, Server

RCLONE, AWS_CLI = peer("RCLONE", "rclone"), peer("AWS_CLI", "aws")
_AWS_CONFIG = """[default]
s3 =
  max_concurrent_requests = 8
  multipart_chunksize = 16MB
  payload_signing_enabled = false
"""


def _ours(folder: Path, bucket: str, environment: dict[str, str]) -> Figures:
    settings: dict[str, object] = {
        "storage.storage_type": "s3",
        "checkpoint.checkpoint_folder": f"s3://{bucket}/ours",
        "run.scale": 0.01,
    }
    settings |= {
        "checkpoint.num_checkpoints_write": 1,
        "checkpoint.num_checkpoints_read": 1,
        "checkpoint.time_between_checkpoints": 0,
    }
    section = summary_of([*MPIRUN, OURS, "workload=llama3_8b", *overrides(settings)], folder, **environment)[
        "checkpointing"
    ]
    rates = {
        name: section[phase]["aggregate_gib_per_second"] for name, phase in (("upload", "save"), ("download", "load"))
    }
    return rates | {"memory": section["load"]["peak_rss_bytes"] / MIB}


def _copier(copy: Sequence[object], remote: str, folder: Path, environment: dict[str, str]) -> Figures:
    """The time that the same command takes for an empty file is taken off, so that start-up does not count."""

    def seconds(source: object, target: object) -> float:
        started = time.perf_counter()
        run([*copy, source, target], **environment)
        return time.perf_counter() - started

    start_up = seconds(folder / "empty", f"{remote}-empty")
    rates = {
        "upload": 1 / (seconds(folder / "source", remote) - start_up),
        "download": 1 / (seconds(remote, folder / "copy") - start_up),
    }
    (folder / "copy").unlink()
    return rates


def s3(bench: Bench) -> None:
    if not MINIO:
        print("S3: not measured, as MinIO is not installed")
        return
    with scratch(bench.tmpfs) as folder, Server(folder) as server:
        (folder / "empty").touch()
        with open(folder / "source", "wb") as file:
            for _ in range(GIB // MIB):
                file.write(os.urandom(MIB))
        (folder / "aws").write_text(_AWS_CONFIG)
        environment = server.environment | {
            "AWS_CONFIG_FILE": str(folder / "aws"),
            "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
        }
        remote = {
            "TYPE": "s3",
            "PROVIDER": "Minio",
            "ENDPOINT": server.endpoint,
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
        }
        environment |= {f"RCLONE_CONFIG_STORE_{name}": value for name, value in remote.items()}
        rclone = [
            RCLONE,
            "copyto",
            "--config=/dev/null",
            "--ignore-times",
            "--ignore-checksum",
            "--s3-disable-checksum",
            "--s3-chunk-size=16M",
        ]
        rclone += ["--s3-upload-concurrency=8", "--multi-thread-streams=8", "--multi-thread-chunk-size=16M"]
        bucket = server.new_bucket().name
        results = bench.race(
            {
                "rclone": (lambda: _copier(rclone, f"store:{bucket}/theirs", folder, environment)) if RCLONE else None,
                "ours": lambda: _ours(folder, bucket, server.environment),
                "AWS CLI": (
                    lambda: _copier([AWS_CLI, "s3", "cp", "--quiet"], f"s3://{bucket}/theirs", folder, environment)
                )
                if AWS_CLI
                else None,
            }
        )
    for figure in ("upload", "download"):
        for other in ("rclone", "AWS CLI"):
            bench.ratio(f"S3 {figure}", results, figure, other, 0.95)
    bench.judge("S3 peak RSS of a rank in MiB", max(figures["memory"] for figures in results["ours"]), most=256)


SUITES = {"s3": s3}
