"""An oversized input of each kind, for the tests and for `make bench`.

Each function makes its files in a folder, and gives the command to run there, the source that the refusal must name,
and the limit that it must name.
"""

import json
import pickle
import struct
import subprocess
import zipfile
from pathlib import Path

from dlio_benchmark.config import limits

RESULT = Path(__file__).parent / "samples/result-v1"
MIB = 2**20
COMMAND_LINE = "the command line"
CASES = {}


def run_capped(command, folder):
    """With 1 GiB of memory. The cap on CPU time only keeps a missing limit from hanging the caller."""
    capped = ["bash", "-c", 'ulimit -v 1048576 -t 40; exec "$@"', "-", *map(str, command)]
    return subprocess.run(capped, cwd=folder, capture_output=True, text=True)


def case(make):
    CASES[make.__name__] = make
    return make


def sparse(path, head, size_bytes):
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(size_bytes)


def workload(folder, text, limit, **others):
    (folder / "workload").mkdir()
    for name, content in {"big": text, **others}.items():
        (folder / f"workload/{name}.yaml").write_text(content)
    return ["dlio", "plan", "workload=big", "--config-dir", ".", "--ranks", 8], "big.yaml", limit


def plan(*overrides):
    return ["dlio", "plan", "workload=llama3_8b", "--ranks", 8, *overrides]


def multiplying(first, refer, levels=9):
    """Keys k0, k1, ..., each made by `refer` from the name of the one before."""
    return [("k0", first), *((f"k{level + 1}", refer(f"k{level}")) for level in range(levels))]


def as_yaml(pairs):
    return "".join(f"{key}: {value}\n" for key, value in pairs)


@case
def yaml_file(folder):
    return workload(folder, "#" * 2 * MIB, limits.YAML_BYTES)


@case
def yaml_aliases_of_a_string(folder):
    return workload(folder, f"s: &s {'x' * 900_000}\nl: [{','.join(['*s'] * 9000)}]", limits.YAML_TEXT)


@case
def yaml_long_key(folder):
    return workload(folder, f"? {'k' * 800_000}\n: {dict.fromkeys(range(4000), 1)}", limits.YAML_TEXT)


@case
def yaml_merge_keys(folder):
    text = "k0: &k0 {a: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {{<<: [{f'*k{n},' * 9}]}}\n" for n in range(9))
    return workload(folder, text, limits.YAML_VALUES)


@case
def yaml_nesting(folder):
    return workload(folder, f"a: {'[' * 100}{']' * 100}", limits.YAML_LEVELS)


@case
def references_to_a_long_string(folder):
    pairs = multiplying("x" * 900_000, lambda name: repr(f"${{workload.{name}}}" * 5), 4)
    return workload(folder, as_yaml(pairs), limits.REFERENCE_TEXT)


@case
def references_to_nothing(folder):
    return workload(folder, as_yaml(multiplying("''", lambda name: repr(f"${{.{name}}}" * 9))), limits.REFERENCES)


@case
def references_to_lists(folder):
    pairs = multiplying([1] * 1000, lambda name: [f"${{workload.{name}}}"] * 9)
    return workload(folder, as_yaml(pairs), limits.REFERENCE_TEXT)


@case
def references_through_resolvers(folder):
    pairs = multiplying("x" * 1000, lambda name: repr(f"${{oc.select:workload.{name},0}}" * 9))
    return workload(folder, as_yaml(pairs), limits.REFERENCE_TEXT)


@case
def references_in_a_long_value(folder):
    return workload(folder, f"a: '{'${oc.env:HOME,${now:%Y}}' * 30_000}'", limits.REFERENCE_SOURCE)


@case
def references_on_the_command_line(folder):
    pairs = multiplying("x" * 1000, lambda name: f"${{hydra.job.env_set.{name}}}" * 9)
    words = [f"hydra.job.env_set.{key}={value}" for key, value in pairs]
    return plan(*words, "hydra.run.dir=${hydra.job.env_set.k9}"), COMMAND_LINE, limits.REFERENCE_TEXT


@case
def defaults_lists(folder):
    others = {f"w{n}": f"defaults: {[f'w{n + 1}'] * 15}" for n in range(15)}
    return workload(folder, "defaults: [w0]", limits.INCLUDED_WORKLOADS, **others, w15="a: 1")


@case
def defaults_of_large_files(folder):
    others = {f"w{n}": f"k{n}: {[1] * 9000}" for n in range(20)}
    return workload(folder, f"defaults: {list(others)}", limits.YAML_VALUES, **others)


@case
def probes(folder):
    return plan(f"workload.run.probes=[{','.join(['small_files'] * 500)}]"), "the workload", limits.PROBES


@case
def long_overrides(folder):
    return plan(*[f"workload.k{n}=[{'1,' * 50_000}1]" for n in range(5)]), COMMAND_LINE, limits.OVERRIDE_TEXT


@case
def values_in_overrides(folder):
    return plan(f"workload.a=[{'1,' * 16_000}1]"), COMMAND_LINE, limits.OVERRIDE_VALUES


@case
def nested_overrides(folder):
    return plan(f"workload.a={'[' * 3000}{']' * 3000}"), COMMAND_LINE, limits.OVERRIDE_LEVELS


def sweep(*overrides):
    return ["dlio_benchmark", "--multirun", "workload=llama3_8b", *overrides]


@case
def shuffled_range(folder):
    return sweep("workload.train.seed=shuffle(range(0,10000000000))"), COMMAND_LINE, limits.SWEEP_RUNS


@case
def sweep_product(folder):
    return sweep(*[f"workload.k{n}=range(0,999)" for n in range(50)]), COMMAND_LINE, limits.SWEEP_RUNS


@case
def sweep_repeats(folder):
    return sweep("workload.train.seed=range(0,999)", "workload.run.repeat=1000"), "sweep", limits.SWEEP_REPEATS


@case
def sweep_of_a_large_workload(folder):
    workload(folder, f"a: {'x' * 900_000}", None)
    return sweep("workload=big", "--config-dir", ".", "workload.train.seed=range(0,999)"), "sweep", limits.SWEEP_TEXT


@case
def spec_aliases(folder):
    (folder / "spec.yaml").write_text(f"- &s read 2 GB/s{' ' * 900_000}per host\n" + "- *s\n" * 9000)
    return ["dlio", "accept", RESULT, "--spec", "spec.yaml"], "spec.yaml", limits.YAML_TEXT


def nests(size_bytes):
    """JSON that takes over twenty times its size in memory."""
    return b'{"a":[' + b"{}," * (size_bytes // 3) + b"{}]}"


@case
def result_size(folder):
    sparse(folder / "summary.json", b"{", 10_000 * MIB)
    return ["dlio", "score", "summary.json"], "summary.json", limits.RESULT_BYTES


@case
def result_values(folder):
    (folder / "summary.json").write_bytes(nests(60 * MIB))
    return ["dlio", "score", "summary.json"], "summary.json", limits.RESULT_VALUES


@case
def baseline_size(folder):
    sparse(folder / "b.baseline.json", b"{", 10_000 * MIB)
    return ["dlio", "compare", "b.baseline.json", RESULT], "b.baseline.json", limits.BASELINE_BYTES


@case
def baseline_values(folder):
    (folder / "b.baseline.json").write_bytes(nests(250 * MIB))
    return ["dlio", "compare", "b.baseline.json", RESULT], "b.baseline.json", limits.BASELINE_VALUES


def log(folder, text, limit):
    (folder / "job.log").write_text(text)
    return ["dlio", "compare", "job.log", RESULT], "job.log", limit


IOR = "IOR-4.0.0: MPI Coordinated Test of Parallel I/O\n"


@case
def log_size(folder):
    sparse(folder / "job.log", IOR.encode() * 100, 10_000 * MIB)
    return ["dlio", "compare", "job.log", RESULT], "job.log", limits.LOG_BYTES


@case
def log_lines(folder):
    return log(folder, IOR + "ab\n" * 20 * MIB, limits.LOG_LINES)


@case
def log_tests(folder):
    return log(folder, IOR * 1_000_000, limits.LOG_TESTS)


@case
def ior_rows(folder):
    head = "access,bw(MiB/s),block(KiB),xfer(KiB),total(s),numTasks\n"
    return log(folder, head + "write,1,1,1,1,1\n" * 1_900_000, limits.LOG_ITERATIONS)


@case
def mdtest_iterations(folder):
    head = "mdtest-4.0.0 was launched with 1 total task(s) on 1 node(s)\nCommand line used: mdtest\n"
    rows = "".join(f"File {verb} : 9 7 8 1\n" for verb in ("creation", "stat", "read", "removal"))
    return log(
        folder, head + f"1 tasks, 1 files\nSUMMARY rate: (of 10000 iterations)\n{rows}" * 9000, limits.LOG_ITERATIONS
    )


def model(name, limit):
    return plan(f"workload.run.model_from={name}"), name, limit


@case
def model_config_size(folder):
    sparse(folder / "config.json", b"{", 10_000 * MIB)
    return model("config.json", limits.MODEL_CONFIG_BYTES)


@case
def model_config_values(folder):
    (folder / "config.json").write_bytes(nests(15 * MIB))
    return model("config.json", limits.MODEL_CONFIG_VALUES)


@case
def model_index_size(folder):
    sparse(folder / "model.safetensors.index.json", b"{", 10_000 * MIB)
    return plan("workload.run.model_from=."), "model.safetensors.index.json", limits.MODEL_INDEX_BYTES


@case
def model_index_values(folder):
    (folder / "model.safetensors.index.json").write_bytes(nests(30 * MIB))
    return plan("workload.run.model_from=."), "model.safetensors.index.json", limits.MODEL_INDEX_VALUES


@case
def model_tensors(folder):
    sizes = dict.fromkeys(("hidden_size", "vocab_size", "intermediate_size", "num_attention_heads"), 8)
    keys = {"model_type": "mixtral", "num_hidden_layers": 10_000, "num_local_experts": 100_000, **sizes}
    (folder / "config.json").write_text(json.dumps(keys))
    return model("config.json", limits.MODEL_TENSORS)


def diff(name, limit):
    return ["dlio", "diff", name, name], name, limit


@case
def safetensors_size(folder):
    sparse(folder / "a.safetensors", struct.pack("<Q", 5000 * MIB), 10_000 * MIB)
    return diff("a.safetensors", limits.SAFETENSORS_BYTES)


@case
def safetensors_values(folder):
    header = nests(90 * MIB)
    (folder / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    return diff("a.safetensors", limits.SAFETENSORS_VALUES)


def saved(folder, content, limit):
    with zipfile.ZipFile(folder / "a.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a/data.pkl", content)
    return diff("a.pt", limit)


# A tuple that holds the one before it twice, 60 times over, and is then hashed as a key.
HASHED_TUPLES = b"\x80\x02})" + b"q\x00h\x00\x86" * 60 + b"Ns."


@case
def pickle_size(folder):
    return saved(folder, bytes(257 * MIB), limits.PICKLE_BYTES)


@case
def pickle_steps(folder):
    return saved(folder, b"\x80\x02" + b"]" * 50 * MIB + b".", limits.PICKLE_STEPS)


@case
def pickle_classes(folder):
    return saved(folder, b"".join(b"cm\nc%d\n" % number for number in range(2_000_000)) + b".", limits.PICKLE_STEPS)


@case
def pickle_shared_tuples(folder):
    return saved(folder, HASHED_TUPLES, limits.PICKLE_STEPS)


@case
def pickle_nesting(folder):
    return saved(folder, b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.", limits.PICKLE_LEVELS)


@case
def pickle_shared_lists(folder):
    value = [1]
    for _ in range(40):
        value = [value, value]
    return saved(folder, pickle.dumps(value), limits.SAVED_VALUES)


@case
def pickle_shared_text(folder):
    return saved(folder, pickle.dumps([["x" * 100_000] * 1000] * 1000), limits.SAVED_TEXT)


def distributed(folder, limit):
    (folder / "a/__0_0.distcp").touch()
    return ["dlio", "diff", "a", "a"], ".metadata", limit


@case
def index_size(folder):
    (folder / "a").mkdir()
    sparse(folder / "a/.metadata", b"\x80", 10_000 * MIB)
    return distributed(folder, limits.PICKLE_BYTES)


@case
def index_shared_tuples(folder):
    (folder / "a").mkdir()
    (folder / "a/.metadata").write_bytes(HASHED_TUPLES)
    return distributed(folder, limits.index_steps(0))


@case
def index_steps(folder):
    (folder / "a").mkdir()
    (folder / "a/.metadata").write_bytes(b"]" * 50 * MIB + b".")
    return distributed(folder, limits.index_steps(0))


@case
def zip_directory(folder):
    size_bytes = 2000 * MIB
    sparse(folder / "a.npz", b"PK\x03\x04", size_bytes)
    with open(folder / "a.npz", "ab") as file:
        file.write(b"PK\x05\x06" + struct.pack("<4H2LH", 0, 0, 1, 1, size_bytes, 0, 0))
    return diff("a.npz", limits.ZIP_DIRECTORY_BYTES)


@case
def npz_expansion(folder):
    header = f"{{'descr': '|u1', 'fortran_order': False, 'shape': ({2**40},)}}\n".encode()
    with zipfile.ZipFile(folder / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + bytes(MIB))
        archive.getinfo("x.npy").file_size = 2**41  # the refusal comes from the directory, before the zeros are read
    return diff("a.npz", limits.ARCHIVE_RATIO)
