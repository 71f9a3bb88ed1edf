"""Each input is refused past its limit, within 1 GiB of memory. `make bench` checks how quickly."""

import io
import pickle
import tracemalloc
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oversized import CASES, MIB, RESULT, run_capped
from support import SAMPLES, settings_of

from dlio_benchmark.config import limits
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.tensorfiles.pickles import read_pickle

QUICK = ("yaml_aliases_of_a_string", "references_to_a_long_string", "result_values", "pickle_shared_tuples")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_an_oversized_input_is_refused(tmp_path, name):
    command, source, limit = CASES[name](tmp_path)
    done = run_capped(command, tmp_path)
    for path in tmp_path.rglob("*.*"):
        path.unlink()  # pytest would keep them
    assert done.returncode == 2 and f"{source}: is past the limit of {limit}. {limit.remedy}" in done.stderr


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    stated = [str(limit) for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert stated and [limit for limit in stated if limit not in manual] == []


def test_a_baseline_opens_with_little_memory(tmp_path):
    done = run_capped(["dlio", "baseline", "show", "v1", "--baselines", SAMPLES], tmp_path)
    assert done.returncode == 0, done.stderr


def test_an_oversized_result_does_not_stop_the_others(dlio, tmp_path):
    CASES["result_size"](tmp_path)
    done = dlio("score", ".", RESULT, "--json")
    assert len(done.json) == 1 and str(limits.RESULT_BYTES) in done.err


def test_ordinary_aliases_and_many_references_are_resolved(tmp_path):
    (tmp_path / "workload").mkdir()
    text = "defaults: [llama3_8b, _self_]\nbase: &base {threads: 3}\nstreaming: {<<: *base}\n"
    (tmp_path / "workload/w.yaml").write_text(text + f"run: {{label: '{'${workload.base.threads}' * 200}'}}")
    settings, _ = settings_of("w", config_dir=tmp_path)
    assert (settings.streaming.threads, settings.run.label) == (3, "3" * 200)


@pytest.mark.parametrize(
    ("override", "words"),
    [("hydra.searchpath=[file://.]", "--config-dir"), ("workload.train.seed=range(0,9,0)", "step of 0")],
)
def test_what_cannot_be_limited_is_refused(runner, override, words):
    runner.benchmark("--multirun", "workload=llama3_8b", override).error(2, words)


def test_a_listed_model_has_the_limit_on_tensors(dlio):
    tensors = f"[{{name:'{{layer}}.{{expert}}',shape:[1],layers:{list(range(200))},experts:100000}}]"
    dlio("plan", "workload=llama3_8b", f"workload.model.tensors={tensors}", "--ranks", 8).error(2, limits.MODEL_TENSORS)


def test_bzip2_is_not_unpacked(dlio, tmp_path):
    np.save(array := io.BytesIO(), np.zeros(9))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", array.getvalue())
    dlio("diff", "a.npz", "a.npz").error(2, "a.npz", "stored or deflated")


def test_a_pickle_is_unpacked_no_further_than_its_stated_size(dlio, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a/data.pkl", bytes(64 * MIB))
        archive.getinfo("a/data.pkl").file_size = 10
    tracemalloc.start()
    done, (_, peak_bytes) = dlio("diff", "a.pt", "a.pt"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert done.error(2, "damaged") and peak_bytes < 32 * MIB


class Fields(SimpleNamespace):
    """Pickled as PyTorch's dataclasses are."""

    __hash__ = object.__hash__


def test_one_shard_cannot_count_twice(dlio, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.distcp").write_bytes(bytes(100))
    place = Fields(relative_path="0.distcp", offset=0, length=100)
    index = Fields(storage_data={Fields(fqn=name): place for name in "xy"})
    (tmp_path / "a/.metadata").write_bytes(pickle.dumps(index))
    dlio("diff", "a", "a").error(2, ".metadata", "overlap")


def test_a_memo_index_does_not_size_the_memo():
    with pytest.raises(ValueError, match="memo index"):
        read_pickle(b"\x80\x02Nr\x00\x00\x10\x00.", Path("a"))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(SCALARS, inner), max_leaves=20
)


@given(VALUES, st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_the_scan_passes_any_ordinary_pickle(value, protocol):
    cycle = ([],)
    cycle[0].append(cycle)
    first, second, ordered, _ = read_pickle(pickle.dumps([value, value, OrderedDict(a=1), cycle], protocol), Path("a"))
    assert first == second == value and ordered.items == {"a": 1}


def test_a_limit_is_the_most_that_is_allowed():
    assert limits.check_settings_size({"ab": ["x" * (MIB - 4)]}, "w") == MIB
    with pytest.raises(InputError, match="1 MiB"):
        limits.check_settings_size({"ab": ["x" * (MIB - 3)]}, "w")
