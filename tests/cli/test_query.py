"""`dlio_benchmark_query`, run in this process, so that it need not be installed."""

import sys
from pathlib import Path

import pytest
from support import Finished

from dlio_benchmark.cli.query import main


@pytest.fixture
def query(monkeypatch, capsys, tmp_path):
    def run(key, *settings):
        words = ["workload=llama_70b", *(f"++workload.{each}" for each in (*settings, f"workflow.query={key}"))]
        monkeypatch.setattr(sys, "argv", ["dlio_benchmark_query", *words])
        return Finished(main(), *capsys.readouterr(), tmp_path)

    return run


@pytest.mark.parametrize(
    ("key", "settings", "printed"),
    [
        ("model.parallelism.tensor", [], "8"),
        ("model.parallelism.data", ["model.parallelism.data=-1"], "-1"),
        ("data_reader.batch_size", ["reader.batch_size=7"], "7"),
        ("workflow.train", ["workflow.train=no"], "False"),
        ("model.optimization_groups", ["model.optimization_groups=[3,4]"], "[3, 4]"),
        ("train.computation_time", ["train.computation_time=0.5"], "{'mean': 0.5}"),
        ("reader.pin_memory", [], "None"),
        ("storage.storage_options.secret_access_key", ["storage.storage_options.secret_access_key=abc"], "REDACTED"),
    ],
)
def test_only_the_value_is_printed(query, key, settings, printed):
    done = query(key, *settings)
    assert (done.status, done.out) == (0, f"{printed}\n")


@pytest.mark.parametrize(("key", "words"), [("model.parallelism.tensr", "Did you mean"), ("", "no key")])
def test_a_wrong_key_gives_a_script_no_value(query, key, words):
    assert (done := query(key)).error(2, words) and not done.out


def test_it_is_one_of_the_packages_programs():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'dlio_benchmark_query = "{main.__module__}:main"' in project
