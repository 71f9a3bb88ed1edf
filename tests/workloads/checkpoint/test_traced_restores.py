"""The bytes that each of our ranks reads, against those of a real framework's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import TINY, settings_of

from dlio_benchmark.workloads.checkpoint.models.families import tensors_of

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

MODEL = TINY | {f"model.transformer.{key}": size for key, size in (("hidden_size", 1024), ("ffn_hidden_size", 2048))}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Each rank's bytes, by the job's size and the pattern. Four ranks saved."""
    folder, groups = tmp_path_factory.mktemp("traced"), tensors_of(settings_of("llama3_8b", MODEL)[0].model)
    shapes = {group.name.format(layer=layer): group.shape for group in groups for layer in group.layers or [0]}
    (folder / "shapes.json").write_text(json.dumps(shapes))
    for ranks in "42":
        script = [sys.executable, Path(__file__).with_name("traced_restore.py"), "shapes.json", folder]
        subprocess.run(["mpirun", "-n", ranks, "--bind-to", "none", *script], cwd=folder, check=True)
    yield lambda ranks, name: [json.loads((folder / f"{ranks}-{rank}.json").read_text())[name] for rank in range(ranks)]
    shutil.rmtree(folder)


def ours(runner, ranks, settings):
    """Each rank's own count of its reads of the files."""
    for old in runner.folder.glob("trace*"):
        old.unlink()
    launcher = ["strace", "-ff", "--seccomp-bpf", "-y", "-s0", "-e", "trace=preadv,preadv2", "-o"]
    script = f'exec {" ".join(launcher)} {runner.folder}/trace{ranks}.$OMPI_COMM_WORLD_RANK "$@"'
    wrapper = ["mpirun", "-n", ranks, "--bind-to", "none", "sh", "-c", script, "sh"]
    assert runner.checkpoints(0, 1, settings, launcher=wrapper).status == 0
    calls = ("".join(map(Path.read_text, runner.folder.glob(f"trace{ranks}.{rank}.*"))) for rank in range(ranks))
    return [sum(int(line.split()[-1]) for line in text.splitlines() if "_states.pt" in line) for text in calls]


def test_a_restart_reads_what_pytorchs_distributed_checkpoint_does_and_a_load_what_safetensors_does(
    runner, traced, disk
):
    cases = [(f"ZeRO {stage}", stage, ranks, {"run.restore": "restart"}) for stage in (0, 1, 3) for ranks in (4, 2)]
    cases += [(f"serve {ways}", 3, 2, {"run.restore": "serve", "model.parallelism.tensor": ways}) for ways in (1, 2)]
    for name, stage, ranks, reading in cases:
        settings = MODEL | {"model.parallelism.zero_stage": stage}
        if ranks == 4:
            assert runner.checkpoints(1, 0, settings, ranks=4).status == 0
        own, theirs = ours(runner, ranks, settings | reading), traced(ranks, name)
        print(f"{name}, on {ranks} ranks: ours {own}, theirs {theirs}")
        assert own == pytest.approx(theirs, rel=0.1), name
