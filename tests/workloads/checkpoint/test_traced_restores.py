"""The bytes that each of our ranks reads, against those of a real framework's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import TINY, settings_of

from dlio_benchmark.workloads.checkpoint.models.families import tensors_of

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

MODEL = TINY | {f"model.transformer.{key}": size for key, size in (("hidden_size", 1024), ("ffn_hidden_size", 2048))}


def traced(runner, action, ranks, stage=0, settings=MODEL):
    groups = tensors_of(settings_of("llama3_8b", settings)[0].model)
    shapes = {group.name.format(layer=layer): group.shape for group in groups for layer in group.layers or [0]}
    (runner.folder / "shapes.json").write_text(json.dumps(shapes))
    script = [sys.executable, Path(__file__).with_name("traced_restore.py")]
    command = ["mpirun", "-n", str(ranks), *script, action, "shapes.json", runner.folder / "theirs", str(stage)]
    lines = subprocess.run(command, cwd=runner.folder, check=True, capture_output=True, text=True).stdout.splitlines()
    return [int(line.split()[1]) for line in sorted(lines)]


def ours(runner, ranks, settings):
    """Each rank's own count of its reads of the files."""
    launcher = ["strace", "-ff", "--seccomp-bpf", "-y", "-s0", "-e", "trace=preadv,preadv2", "-o"]
    script = f'exec {" ".join(launcher)} {runner.folder}/trace{ranks}.$OMPI_COMM_WORLD_RANK "$@"'
    wrapper = ["mpirun", "-n", ranks, "--bind-to", "none", "sh", "-c", script, "sh"]
    assert runner.checkpoints(0, 1, settings, launcher=wrapper).status == 0
    calls = ("".join(map(Path.read_text, runner.folder.glob(f"trace{ranks}.{rank}.*"))) for rank in range(ranks))
    return [sum(int(line.split()[-1]) for line in text.splitlines() if "_states.pt" in line) for text in calls]


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_restart_reads_what_pytorchs_distributed_checkpoint_does(runner, stage):
    settings = MODEL | {"model.parallelism.zero_stage": stage}
    assert runner.checkpoints(1, 0, settings, ranks=4).status == 0
    traced(runner, "save", 4, stage)
    for ranks in (4, 2):
        own, theirs = ours(runner, ranks, settings | {"run.restore": "restart"}), traced(runner, "load", ranks, stage)
        print(f"ZeRO {stage}, 4 ranks to {ranks}: ours {own}, theirs {theirs}")
        assert own == pytest.approx(theirs, rel=0.1)


@pytest.mark.parametrize("tensor", [1, 2])
def test_a_models_load_reads_what_safetensors_does(runner, tensor):
    wide = MODEL | {
        "model.transformer.hidden_size": 4096,
        "model.transformer.ffn_hidden_size": 8192,
        "model.num_layers": 1,
    }
    wide |= {"model.optimizer_datatype": "int8"}  # which is not read
    assert runner.checkpoints(1, 0, wide, ranks=4).status == 0
    own = ours(runner, 2, wide | {"run.restore": "serve", "model.parallelism.tensor": tensor})
    theirs = traced(runner, "serve", tensor, settings=wide) * (2 // tensor)
    print(f"tensor parallelism {tensor}: ours {own}, theirs {theirs}")
    assert own == pytest.approx(theirs, rel=0.1)
