"""How large each kind of input may be once it is expanded. A small file can stand for gigabytes.

Each limit is far above real use, and is checked before the memory or the time is spent. The manual lists them all.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dlio_benchmark.errors import InputError
from dlio_benchmark.units import GIB, KIB, MIB, format_size


@dataclass(frozen=True)
class Limit:
    most: int
    counted: str  # it follows the figure; one that starts with "of" counts bytes
    remedy: str

    def __str__(self) -> str:
        return f"{format_size(self.most) if self.counted.startswith('of ') else f'{self.most:,}'} {self.counted}"

    def check(self, found: float, source: object) -> None:
        if found > self.most:
            raise InputError(f"is past the limit of {self}. {self.remedy}", str(source))


_WRONG_FILE = "Check that it is the right file."
_FEWER_REFERENCES = "Write some values out, or shorten them."
_SPLIT_SWEEP = "Split it into several sweeps."
_CUT_LOG = "Cut the runs that you need out of it."
_SAVE_IN_PARTS = "Save it in several files, or check that it is the right file."

YAML_BYTES = Limit(MIB, "of YAML", _WRONG_FILE)
YAML_LEVELS = Limit(20, "levels, with aliases expanded", "Nest it less deeply.")
YAML_VALUES = Limit(10_000, "values, with aliases expanded", "Use fewer values or aliases.")
YAML_TEXT = Limit(MIB, "of keys and values, with aliases expanded", "Shorten them, or use fewer aliases.")

INCLUDED_WORKLOADS = Limit(50, "workloads through defaults lists, with repeats", "Build on fewer files.")
PROBES = Limit(100, "probes", "Name fewer in run.probes.")
OVERRIDE_TEXT = Limit(32 * KIB, "of overrides", "Put the settings in a workload file.")
OVERRIDE_VALUES = Limit(2000, "values in overrides", "Put the settings in a workload file.")
OVERRIDE_LEVELS = Limit(20, "levels of brackets", "Nest them less deeply.")
REFERENCE_SOURCE = Limit(8 * KIB, "of values that hold ${...} references", _FEWER_REFERENCES)
REFERENCES = Limit(1000, "${...} references, with those that they lead to", _FEWER_REFERENCES)
REFERENCE_TEXT = Limit(64 * KIB, "of text through ${...} references", _FEWER_REFERENCES)
SWEEP_RUNS = Limit(1000, "runs in a sweep", _SPLIT_SWEEP)
SWEEP_REPEATS = Limit(10_000, "runs in a sweep, with run.repeat", _SPLIT_SWEEP)
SWEEP_TEXT = Limit(32 * MIB, "of settings over all the runs of a sweep", _SPLIT_SWEEP)
IOR_SCRIPT_BYTES = Limit(MIB, "of script", _WRONG_FILE)
IOR_TESTS = Limit(1000, "tests in one job", "Split it into several jobs.")
ENDPOINT_FILE_BYTES = Limit(MIB, "of endpoints", _WRONG_FILE)

RESULT_BYTES = Limit(64 * MIB, "of JSON", _WRONG_FILE)
RESULT_VALUES = Limit(5_000_000, "JSON keys and values", _WRONG_FILE)
BASELINE_BYTES = Limit(GIB, "of JSON in a baseline", "Save fewer runs.")
BASELINE_VALUES = Limit(150_000_000, "JSON keys and values in a baseline", "Save fewer runs.")
LOG_BYTES = Limit(64 * MIB, "of log", _CUT_LOG)
LOG_LINES = Limit(2_000_000, "lines", _CUT_LOG)
LOG_TESTS = Limit(10_000, "tests", _CUT_LOG)
LOG_ITERATIONS = Limit(100_000, "iterations over all tests", _CUT_LOG)

MODEL_CONFIG_BYTES = Limit(16 * MIB, "of JSON in a model's config", _WRONG_FILE)
MODEL_CONFIG_VALUES = Limit(500_000, "JSON keys and values in a model's config", _WRONG_FILE)
MODEL_INDEX_BYTES = Limit(100 * MIB, "of JSON in a model's index", _WRONG_FILE)
MODEL_INDEX_VALUES = Limit(5_000_000, "JSON keys and values in a model's index", _WRONG_FILE)
MODEL_BUILD_SECONDS = Limit(20, "seconds of CPU time to build a model", "Check the sizes in it.")
MODEL_BUILD_BYTES = Limit(GIB, "of memory to build a model", "Check the sizes in it.")
MODEL_TENSORS = Limit(10_000_000, "tensors, over all layers and experts", "Use fewer layers or experts.")
SAFETENSORS_BYTES = Limit(100 * MIB, "of safetensors header", _SAVE_IN_PARTS)
SAFETENSORS_VALUES = Limit(5_000_000, "JSON keys and values in a header", _SAVE_IN_PARTS)
ZIP_DIRECTORY_BYTES = Limit(32 * MIB, "of zip directory", _SAVE_IN_PARTS)
ARCHIVE_RATIO = Limit(100, "times its own size in tensors, past the first 16 GiB", "Save it without compression.")
ARCHIVE_FREE_BYTES = 16 * GIB  # zeros shrink a thousandfold, and are real
PICKLE_BYTES = Limit(256 * MIB, "of pickle", _SAVE_IN_PARTS)
PICKLE_LEVELS = Limit(200, "levels in a pickle", _WRONG_FILE)
PICKLE_STEPS = Limit(5_000_000, "pickle steps, with references expanded", _SAVE_IN_PARTS)
SAVED_VALUES = Limit(2_000_000, "saved values, with references expanded", _SAVE_IN_PARTS)
SAVED_TEXT = Limit(256 * MIB, "of names and text, with references expanded", _SAVE_IN_PARTS)


def index_steps(shard_bytes: int) -> Limit:
    """A distributed checkpoint's index takes about 140 steps for each shard, and a shard has over 1,000 bytes."""
    most = min(PICKLE_STEPS.most + shard_bytes // 4, 200_000_000)
    return replace(PICKLE_STEPS, most=most, remedy="Check that it belongs to these shards.")


def check_settings_size(tree: object, source: object) -> int:
    """Returns the size of its text. A key counts once for each value under it, as it does in their dotted names."""
    values, text_bytes, pending = 0, 0, [(tree, 0, 0)]
    while pending:
        node, key_bytes, level = pending.pop()
        if isinstance(node, Mapping):
            pending += [(value, key_bytes + len(str(key)), level + 1) for key, value in node.items()]
        elif isinstance(node, list | tuple):
            pending += [(value, key_bytes, level + 1) for value in node]
        else:
            text_bytes += len(str(node))
        values, text_bytes = values + 1, text_bytes + key_bytes
        YAML_LEVELS.check(level, source)
        YAML_VALUES.check(values, source)
        YAML_TEXT.check(text_bytes, source)
    return text_bytes


def count_json_values(content: bytes) -> int:
    """Without parsing: each key and each value follows one of these marks. Those within strings count too."""
    return len(content) - len(content.translate(None, b"[{,:"))
