"""What a timed span holds, and what it leaves out."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from simulated_mpi import Network, place_of
from support import strict_json

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.timing import time_span
from dlio_benchmark.workloads.training import epoch

ONE_READ_A_SAMPLE = {"dataset.format": "npy", "dataset.record_length_bytes": 100, "reader.read_threads": 0}


def recorder(**members):
    return SimpleNamespace(started_utc="", dead_jobs=set(), **members)


def on_two_ranks(network, events, work):
    def rank(group):
        progress = SimpleNamespace(start=lambda *_: events.append(("ready", group.rank)), stop=lambda: None)
        return work(RunContext(Settings(), group, place_of(group.rank, [0, 0]), recorder(progress=progress), "id"))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, network.groups))


def test_no_rank_starts_a_span_until_all_are_ready():
    network, events = Network(2), []
    # Rank 1 hears nothing until rank 0 has either gone ahead or begun to wait for it.
    network.is_held_up = lambda rank: rank == 1 and ("step", 0) not in events and not network.barriers_entered[0]
    on_two_ranks(
        network, events, lambda context: time_span(context, "", 1, 1, lambda _: events.append(("step", context.rank)))
    )
    assert [kind for kind, _ in events] == ["ready", "ready", "step", "step"]


def test_ranks_meet_between_the_steps_of_a_span():
    network, events = Network(2), []

    def work(context):
        def first(_):
            while context.rank == 1 and network.barriers_entered[0] < 2 and ("second", 0) not in events:
                pass
            events.append(("first", context.rank))

        time_span(context, "", 1, 1, first, lambda _: events.append(("second", context.rank)))

    on_two_ranks(network, events, work)
    assert [kind for kind, _ in events[2:]] == ["first", "first", "second", "second"]


def test_storage_refuses_the_main_thread(tmp_path):
    (group,) = Network(1).groups
    context = RunContext(Settings(), group, place_of(0, [0]), recorder(note_storage=lambda _: None), "id")
    storage = context.open_storage(str(tmp_path))
    assert context.run(lambda: storage.size("missing")) is None and storage.locate("a") == f"{tmp_path}/a"
    with pytest.raises(RuntimeError, match="main thread"):
        storage.size("missing")


def test_every_training_step_waits_for_the_slowest_rank(runner):
    faults = [{"call": "preadv", "rank": 1, "sleep": 0.2}]
    done = runner.training(ONE_READ_A_SAMPLE, generate=True, ranks=2, faults=faults)
    assert done.status == 0
    rank0 = strict_json((done.results / "0_per_epoch_stats.json").read_text())["1"]
    assert float(rank0["duration"]) > 4 * 0.2  # rank 1's last two steps, of two reads each


def test_preprocessing_takes_its_time_for_each_sample(runner):
    settings = ONE_READ_A_SAMPLE | {"reader.preprocess_time": 0.01, "train.computation_time": 0.02}
    (epoch,) = runner.training(settings, generate=True, clock="simulated").summary["training"]["train"]["epochs"]
    assert (epoch["io_seconds_per_step"], epoch["au_percent"]) == pytest.approx((0.02, 50), rel=1e-3)
    assert epoch["samples_per_second"] == pytest.approx(2 / 0.04, rel=1e-3)


def test_the_first_step_is_not_counted(runner):
    faults = [{"call": "preadv", "path": "img_00_", "sleep": 7}]
    settings = ONE_READ_A_SAMPLE | {"train.computation_time": 0.02, "reader.file_shuffle": "off"}
    done = runner.training(settings, generate=True, faults=faults, clock="simulated")
    (epoch,) = done.summary["training"]["train"]["epochs"]
    assert (epoch["au_percent"], epoch["duration_seconds"]) == pytest.approx((100, 7 + 6 * 0.02), rel=1e-3)


@pytest.mark.slow
def test_a_checkpoint_is_left_out_of_its_epoch(runner):
    settings = ONE_READ_A_SAMPLE | {"train.computation_time": 0.02, "checkpoint.steps_between_checkpoints": 3}
    settings |= {"workflow.checkpoint": True, "checkpoint.checkpoint_folder": runner.folder / "saved"}
    faults = [{"call": "pwrite", "path": "states", "sleep": 100}]
    summary = runner.training(settings, generate=True, faults=faults, clock="simulated").summary
    (epoch,) = summary["training"]["train"]["epochs"]
    assert (epoch["au_percent"], epoch["duration_seconds"]) == pytest.approx((100, 6 * 0.02), rel=1e-3)
    assert min(summary["checkpointing"]["save"]["durations_seconds"]) >= 100


def test_short_steps_are_true_on_average_though_every_sleep_overshoots(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(epoch, "clock", lambda: now[0])
    monkeypatch.setattr(epoch, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds + 60e-6))
    compute = epoch.Pacer(group=None).compute
    assert sum(compute(375e-6) for _ in range(1000)) == pytest.approx(0.375 + 60e-6)


def test_a_hold_up_is_not_repaid_from_later_steps(monkeypatch):
    now, delays = [0.0], iter([4.0])
    monkeypatch.setattr(epoch, "clock", lambda: now[0])
    monkeypatch.setattr(epoch, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds + next(delays, 0)))
    paced = epoch.Pacer(group=None)
    assert paced.compute(0.02) == pytest.approx(4.02)
    paced.reset()
    assert [paced.compute(0.02) for _ in range(3)] == pytest.approx([0.02] * 3)


def test_a_tiered_checkpoint_is_durable_only_when_its_manifest_says_so(runner):
    settings = {"tiering.scratch_folder": runner.folder / "scratch", "tiering.mode": "sync", "run.scale": 0.01}
    faults = [{"call": "replace", "path": "/data/.*manifest", "after": 1, "sleep": 0.5}]
    (save,) = runner.checkpoints(1, 0, settings, faults=faults).summary["checkpointing"]["save"]["checkpoints"]
    assert save["duration_seconds"] >= save["drain_seconds"] + 0.5
