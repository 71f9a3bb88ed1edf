"""The runs and the commands whose output every later release must still give.

`python tests/golden/scenarios.py` records them with whichever release is importable. A release adds its own
scenarios; what is recorded already is never recorded again.
"""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

GOLDEN = Path(__file__).parent

_CHECKPOINTS = (
    "dlio_benchmark workload=llama3_8b workload.run.scale=0.00002 workload.checkpoint.time_between_checkpoints=0"
)
_COUNTS = "workload.checkpoint.num_checkpoints_write=3 workload.checkpoint.num_checkpoints_read=2"
_INCREMENTS = "workload.incremental.method=tree workload.incremental.chunk_size=4KiB"
_TIERS = "workload.tiering.scratch_folder=scratch"
_TRAINING = (
    "dlio_benchmark workload=unet3d_b200 workload.workflow.generate_data=true workload.dataset.num_files_train=12 "
    "workload.dataset.record_length_bytes=9000 workload.dataset.record_length_bytes_stdev=0 workload.train.epochs=2 "
    "workload.reader.batch_size=2 workload.train.computation_time=0.001"
)
_EVALUATION = (
    "workload.workflow.evaluation=true workload.dataset.num_files_eval=4 workload.evaluation.eval_time=0.001 "
    "workload.workflow.checkpoint=true workload.model.model_size_bytes=9000 "
    "workload.checkpoint.checkpoint_after_epoch=1 workload.checkpoint.epochs_between_checkpoints=1"
)
_PROBES = "workload.run.scale=0.0005 workload.bandwidth.iterations=2 workload.metadata.iterations=2"

RUNS = {
    "full": f"{_CHECKPOINTS} {_COUNTS}",
    "incremental": f"{_CHECKPOINTS} {_COUNTS} {_INCREMENTS}",
    "tiered": f"{_CHECKPOINTS} {_COUNTS} {_TIERS} workload.tiering.mode=sync",
    "tiered_incremental": f"{_CHECKPOINTS} {_COUNTS} {_INCREMENTS} {_TIERS}",
    "discard": f"{_CHECKPOINTS} {_COUNTS} workload.storage.storage_type=discard",
    "training": _TRAINING,
    "training_with_checkpoints": f"{_TRAINING} {_EVALUATION}",
    "acceptance": f"dlio_benchmark workload=acceptance {_PROBES} workload.bandwidth.direct=false",
    "ior": "dlio ior -o f -i 2",
    "mdtest": "dlio mdtest -n 10 -w 100 -e 100 -i 2",
}

# They work on the recorded results, so that what they print depends on the release alone.
COMMANDS = [
    "plan workload=llama3_70b --ranks 64 --hosts 8 --host-memory 512GiB --accelerator h100 --json",
    f"plan workload=llama3_8b {_INCREMENTS} {_TIERS} --json",
    "verify checkpoint --json",
    "score results --json",
    "score results --csv",
    "baseline list --json",
    "baseline show before --json",
    *(f"compare results/{name} results/{name} --json" for name in RUNS),
    "compare before results/full --junit",
    "accept results/acceptance results/training --spec spec.yaml --json",
    "stall --compute 200ms --io 50ms --speedup 3 --write 60s --mtbf 24h --json",
    "stall results/training --json",
    "dedup old.bin new.bin --chunk-size 64 --json",
    "diff old.bin new.bin --dtype float32 --tolerance 0.1 --json",
    "report results -o report.html",
]
_SUBCOMMANDS = "plan verify score baseline compare report accept stall dedup diff clean ior mdtest"
PROGRAMS = ["dlio_benchmark", *(f"dlio {command}" for command in _SUBCOMMANDS.split())]

_OPEN_TABLES = ("host_cpuinfo", "host_meminfo")  # their keys are the kernel's


def run(name, folder):
    """The result files of one scenario, by name."""
    program, *arguments = RUNS[name].split()
    arguments += ["--results", "results"] if program == "dlio" else ["hydra.run.dir=results"]
    done = subprocess.run(["mpirun", "-n", "2", program, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {path.name: json.loads(path.read_text()) for path in sorted((folder / "results").glob("*.json"))}


def lay_out_inputs(folder):
    shutil.copytree(GOLDEN / "results", folder / "results")
    shutil.copytree(GOLDEN / "baselines", folder / "baselines")
    shutil.copytree(GOLDEN.parent / "samples/checkpoint-v1", folder / "checkpoint")
    (folder / "spec.yaml").write_text("read: 1 KB/s\nwrite p99: under 1 ns\ncreate: 900M a second\nau: 1%\n")
    (folder / "old.bin").write_bytes(bytes(1024))
    (folder / "new.bin").write_bytes(bytes(512) + b"\0\0\x80\x3f" * 128)


def parsed(command, text):
    """A command's output as JSON values. Plain text is for people, and may be reworded."""
    if "--csv" in command:
        return list(csv.DictReader(io.StringIO(text)))
    if "--junit" in command:
        return [{element.tag: element.attrib} for element in ElementTree.fromstring(text).iter()]
    return json.loads(text) if "--json" in command else None


def flags_in(help_text):
    return sorted(set(re.findall(r"(?<![\w-])--?[A-Za-z][\w.-]*\b", help_text)))


def shape_of(value, path="$"):
    """The JSON types found at each path. All the items of a list share one path."""
    shape = {path: {"null" if value is None else type(value).__name__}}
    if isinstance(value, dict) and not path.endswith(_OPEN_TABLES):
        parts = [shape_of(item, f"{path}.{key}") for key, item in value.items()]
    else:
        parts = [shape_of(item, f"{path}[]") for item in value] if isinstance(value, list) else []
    for part in parts:
        for inner, types in part.items():
            shape.setdefault(inner, set()).update(types)
    return shape


def _anonymous(document, folder):
    text = json.dumps(document | {key: {} for key in _OPEN_TABLES if key in document}, separators=(",", ":"))
    text = re.sub(r'"(mount_options|kernel)":"[^"]*"', r'"\1":"left out"', text.replace(str(folder), "/mnt/test"))
    return text + "\n"


def _record():
    for name in RUNS:
        if not (target := GOLDEN / "results" / name).exists():
            with tempfile.TemporaryDirectory() as folder:
                files = run(name, Path(folder))
                target.mkdir(parents=True)
                for file, document in files.items():
                    (target / file).write_text(_anonymous(document, folder))
    if not (GOLDEN / "baselines").exists():
        subprocess.run(["dlio", "baseline", "save", "before", "results/full"], cwd=GOLDEN, check=True)
    path = GOLDEN / "commands.json"
    recorded = json.loads(path.read_text()) if path.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        lay_out_inputs(Path(folder))
        for command in COMMANDS:
            done = subprocess.run(["dlio", *command.split()], cwd=folder, capture_output=True, text=True)
            assert "error" not in done.stderr, done.stderr
            shape = {where: sorted(types) for where, types in shape_of(parsed(command, done.stdout)).items()}
            recorded.setdefault(command, {"status": done.returncode, "shape": shape})
    for program in PROGRAMS:
        text = subprocess.run([*program.split(), "--help"], capture_output=True, text=True, check=True).stdout
        recorded.setdefault(program, {"flags": flags_in(text)})
    lines = (f"{json.dumps(command)}:{json.dumps(entry, separators=(',', ':'))}" for command, entry in recorded.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    sys.exit(_record())
