"""Real writers, held to the same rules as ours."""

import shutil
import subprocess
import sys
import warnings

import pytest
from fixtures import is_proved_but_for_other_tests
from support import TINY, files_in, flip_bit, overrides, tracing

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

STEP = "global_epoch1_step1"
EMBEDDING = "model.embed_tokens.weight"


def keys_of(engine, **more):
    return {"run.engine": engine.split()[0], "run.engine_async": "async" in engine} | more


def plain_load(engine, folder):
    """The whole embedding, as a user of the library would get it."""
    if engine.startswith("dcp"):
        import torch.distributed.checkpoint as dcp

        state = {EMBEDDING: torch.zeros(1024, 256, dtype=torch.float16)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dcp.load(state, checkpoint_id=folder, no_dist=True)
        return state[EMBEDDING]
    from safetensors.torch import load_file

    load = load_file if engine == "safetensors" else lambda path: torch.load(path, weights_only=True)
    return torch.cat([load(path)[EMBEDDING] for path in sorted(folder.glob("*model_states*"))])


@pytest.mark.parametrize("engine", ["torch", "safetensors", "dcp", "dcp async"])
def test_the_library_itself_loads_what_was_written(runner, dlio, disk, engine):
    done = runner.checkpoints(2, 2, keys_of(engine), ranks=2)
    section = done.summary["checkpointing"]
    assert (section["engine"], section["load"]["verified"]) == (engine, True)
    assert is_proved_but_for_other_tests(done.summary["trust"])
    assert 1 <= sum(files_in(runner.data / STEP).values()) / section["size_bytes"] < 1.02
    assert ("blocked_seconds" in section["save"]["checkpoints"][0]) == ("async" in engine)
    first, second = (plain_load(engine, runner.data / f"global_epoch1_step{n}").view(torch.int16) for n in (1, 2))
    assert first.shape == (1024, 256) and (first == second).float().mean() < 0.001 and len(first.unique()) > 60_000
    (row,) = dlio("score", done.results, "--json").json
    assert (row["mode"], row["fills_mlperf_columns"]) == (engine, False)

    assert dlio("verify", runner.data).status == 0
    largest = max((runner.data / STEP).iterdir(), key=lambda path: path.stat().st_size)
    flip_bit(largest, largest.stat().st_size // 2)
    assert dlio("verify", runner.data).status == 1
    if "async" not in engine:
        runner.checkpoints(0, 1, keys_of(engine), ranks=2).error(1, "wrong data", "of optimizer.")


NOTE_GROWTH = """
import os
from importlib.metadata import entry_points
from dlio_benchmark.workloads.checkpoint.engines.libraries import TorchSave

def resident_bytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

def load(library, path, tensors, real=TorchSave.load):
    before, loaded = resident_bytes(), real(library, path, tensors)
    with open("growth", "a") as file:
        print((resident_bytes() - before) / path.stat().st_size, file=file)
    return loaded

TorchSave.load = load
entry_points(group="console_scripts")["dlio_benchmark"].load()()
"""


def test_a_restore_finds_no_pages_at_hand(tmp_path):
    """Loading into pages that the last checkpoint had used was 1.7 times as fast as a real restart."""
    counts = {"checkpoint.num_checkpoints_write": 3, "checkpoint.num_checkpoints_read": 3, "model.num_layers": 8}
    words = overrides(TINY | keys_of("torch") | counts)
    subprocess.run([sys.executable, "-c", NOTE_GROWTH, "workload=llama3_8b", *words], cwd=tmp_path, check=True)
    assert min(map(float, (tmp_path / "growth").read_text().split())) > 0.8


def test_dcp_restores_on_another_number_of_ranks(runner, dlio, disk):
    assert runner.checkpoints(1, 0, keys_of("dcp"), ranks=4).status == 0
    section = runner.checkpoints(0, 1, keys_of("dcp"), ranks=2).summary["checkpointing"]
    assert section["load"]["verified"] and section["load"]["checkpoints"][0]["bytes"] == section["size_bytes"]
    assert is_proved_but_for_other_tests(section["load"]["trust"])
    runner.checkpoints(0, 1).error(2, "run.engine=dcp")


def test_files_are_synced_ours_are_replaced_and_others_are_not(runner, dlio, tmp_path):
    launcher, trace = tracing(runner, "fsync")
    assert runner.checkpoints(1, 0, keys_of("torch"), launcher=launcher).status == 0
    assert all(f"{kind}_states.pt>)" in trace() for kind in ("model", "optim"))
    streamed = runner.checkpoints()
    other = runner.checkpoints(settings=keys_of("safetensors"))
    assert other.status == 0 and not list(runner.data.rglob("*.pt"))
    assert dlio("report", streamed.results, other.results).status == 0
    assert "safetensors writes at" in (tmp_path / "report.html").read_text()

    from safetensors.torch import save_file

    victim = next(runner.data.rglob("*model_states.safetensors"))
    save_file({"mine": torch.ones(9)}, victim)
    before = shutil.copy(victim, tmp_path / "before")
    runner.checkpoints(settings=keys_of("safetensors")).error(2, victim.name)
    assert victim.read_bytes() == before.read_bytes()


@pytest.mark.parametrize("engine", ["torch", "safetensors", "dcp"])
def test_a_write_that_is_cut_off_fails_loudly_and_the_next_run_clears_up(runner, engine):
    limited = runner.checkpoints(1, 0, keys_of(engine), launcher=["prlimit", f"--fsize={2**20}"])
    assert "during save 1 of 1" in limited.error(1) and limited.failure
    assert runner.checkpoints(1, 0, keys_of(engine)).status == 0


def test_a_state_that_would_not_fit_is_refused(runner, dlio):
    planned = dlio("plan", "workload=llama3_8b", "workload.run.engine=torch", "--json").json
    assert planned["per_rank"]["memory_bytes"] > planned["per_rank"]["most_bytes"]
    scaled = dlio("plan", "workload=llama3_8b", *overrides({"run.engine": "torch", "run.scale": 0.01}), "--json").json
    assert scaled["size_bytes"] == pytest.approx(0.01 * planned["size_bytes"], rel=0.01)
    runner.checkpoints(
        settings=keys_of("torch") | {"model.transformer.hidden_size": 1024 * TINY["model.transformer.hidden_size"]}
    ).error(2, "run.scale")


def test_dcp_writes_and_reads_a_subset(runner):
    keys = keys_of("dcp", **{"checkpoint.mode": "subset", "model.parallelism.data": 8})
    assert runner.checkpoints(settings=keys, ranks=2).summary["checkpointing"]["load"]["verified"]
