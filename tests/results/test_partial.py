"""unfinished.json and failure.json, as the releases stored them and as they are written now."""

import json

import pytest
from support import SAMPLES

from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.results.partial import PartialResult, TrainingOutline, read_partial_summary
from dlio_benchmark.results.schema.summary import summary_from_json
from dlio_benchmark.results.schema.training import Epoch
from dlio_benchmark.units import GIB

STORED = SAMPLES / "unfinished-v2"


def stored(name):
    return json.loads(next((STORED / name).iterdir()).read_text())


@pytest.mark.parametrize(
    ("name", "series", "section", "phase", "rate"),
    [
        ("full", "checkpoint.write", "checkpointing", "save", None),
        ("incremental", "checkpoint.write", "checkpointing", "save", None),
        ("soak", "checkpoint.write", "checkpointing", "save", None),
        ("acceptance", "checkpoint_writes.write", "checkpoint_writes", "write", None),
        ("acceptance", "large_reads.read", "large_reads", "read", None),
        ("mdtest", "metadata.file_stat", "metadata", "file_stat", lambda span: 5 / span["duration_seconds"]),
        ("training", "training.samples", "training", "train", lambda epoch: epoch["samples_per_second"]),
    ],
)
def test_what_a_release_stored_opens_as_a_partial_result(name, series, section, phase, rate):
    found = discover([STORED / name])
    (run,) = found.partial
    rate = rate or (lambda span: span["bytes"] / GIB / span["duration_seconds"])
    assert run.series[series].samples == pytest.approx([rate(span) for span in stored(name)[section][phase]])
    assert run.summary.partial.startswith("the run is still going" if name == "soak" else "the run failed: ")
    assert not found.runs and "partial" in run.warning_codes


def test_a_failure_of_the_first_release_gives_its_reason():
    found = discover([SAMPLES / "unfinished-v1"])
    assert not found.partial and "the run failed: write at offset 0 failed" in found.skipped[0]


def test_a_damaged_span_leaves_only_the_reason(tmp_path):
    document = stored("full")
    document["checkpointing"]["save"][0]["duration_seconds"] = 0
    (tmp_path / "failure.json").write_text(json.dumps(document))
    found = discover([tmp_path])
    assert not found.partial and "No space left" in found.skipped[0]


def test_it_is_written_as_the_release_wrote_it(tmp_path):
    document = stored("training")
    summary = summary_from_json(document["so-far"]["summary"], tmp_path)
    epochs = [Epoch(samples_per_second=3.0, au_percent=None)]
    outlines, spans = {"training": TrainingOutline("unet3d")}, {"training": {"train": epochs}}
    result = PartialResult(summary.tool, summary.command, summary.started_utc, summary, outlines, spans)
    written = result.as_failure_json(document["failed_utc"], document["error"])
    assert written == document | {"training": {"train": [{"samples_per_second": 3.0, "au_percent": None}]}}
    (tmp_path / "failure.json").write_text(json.dumps(written))
    assert read_partial_summary(tmp_path / "failure.json", has_failed=True).training.train.epochs == epochs


def test_a_soak_is_scored_by_all_its_checkpoints_and_not_those_listed(dlio, tmp_path):
    document = stored("soak")
    soak = document["so-far"]["summary"]["soak"]["checkpoint.write"]
    soak |= {"count": 500, "windows": [{"end_seconds": 50, "count": 500, "seconds": 50, "rate": 3.0}]}
    (tmp_path / "unfinished.json").write_text(json.dumps(document))
    write = dlio("score", tmp_path, "--json").json[0]["write"]
    assert (write["count"], write["aggregate_gib_per_second"]) == (500, 3.0)
