"""The types of summary.json: their published schema, and what they make of damaged files."""

import copy
import json
import random
from pathlib import Path

import jsonschema
import pytest
from support import TESTS

from dlio_benchmark.analysis.checks import hold
from dlio_benchmark.analysis.doubts import Policy
from dlio_benchmark.analysis.findings import findings_in
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.score import score, score_csv, score_table
from dlio_benchmark.analysis.spec import read_spec
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.schema.summary import json_schema, summary_from_json, to_json

PUBLISHED_SCHEMA = json.loads((TESTS.parent / "docs/summary.schema.json").read_text())
RELEASED = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(TESTS.glob("golden/results/*/summary.json"))
}
GONE = object()
DAMAGE = [GONE, None, 0, -1, 1e308, 10**30, True, "", "text", [], [0], {}, {"key": None}]


def test_the_published_schema_is_that_of_the_types():
    assert json_schema() == PUBLISHED_SCHEMA, "run: make schema"


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_result_fits_the_schema_and_comes_back_whole(name):
    jsonschema.validate(RELEASED[name], PUBLISHED_SCHEMA)
    assert to_json(summary_from_json(RELEASED[name], Path())) == RELEASED[name]


def test_a_damaged_result_is_refused_with_the_name_of_the_field(tmp_path, dlio):
    document = copy.deepcopy(RELEASED["full"])
    document["checkpointing"]["save"]["durations_seconds"][1] = "slow"
    (tmp_path / "summary.json").write_text(json.dumps(document))
    dlio("score", tmp_path / "summary.json").error(2, "damaged", "checkpointing.save.durations_seconds[1]")


def test_a_fault_of_ours_is_not_called_a_damaged_file(monkeypatch, dlio):
    monkeypatch.setattr("dlio_benchmark.analysis.score._phase_score", lambda *_: {}["our fault"])
    with pytest.raises(KeyError, match="our fault"):
        dlio("score", TESTS / "golden/results/full")


def places_in(node, path=()):
    """Of a list, only the first item."""
    items = node.items() if isinstance(node, dict) else enumerate(node[:1]) if isinstance(node, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places_in(item, (*path, key))


def damaged(document, place, value):
    document = node = copy.deepcopy(document)
    for key in place[:-1]:
        node = node[key]
    if value is GONE:
        del node[place[-1]]
    else:
        node[place[-1]] = value
    return document


@pytest.mark.parametrize("name", RELEASED)
def test_any_damage_is_either_refused_or_harmless(name, tmp_path):
    (tmp_path / "spec.yaml").write_text("read: 1 GB/s\nwrite p99: under 1 ms\ncreate: 9K a second\nau: 90%\n")
    spec, generator, refused = read_spec(tmp_path / "spec.yaml", []), random.Random(name), 0
    places = list(places_in(RELEASED[name]))
    for _ in range(200):
        try:
            run = Run(tmp_path, damaged(RELEASED[name], generator.choice(places), generator.choice(DAMAGE)), tmp_path)
        except InputError:
            refused += 1
            continue
        rows, _ = score([run])
        json.dumps([score_table(rows), score_csv(rows), *map(to_json, rows)], allow_nan=False)
        findings_in([run], hold(spec.requirements, [run], Policy()))
    assert 0 < refused < 200
