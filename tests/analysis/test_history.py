import random

import pytest
from fixtures import our_run

from dlio_benchmark.analysis.compare import by_name
from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.report.trends import steps_in

DAY = 86400


def nightly(folder, levels, seed=0):
    chance = random.Random(seed)
    for night, level in enumerate(levels):
        drifted = level * chance.gauss(1, 0.03)
        changes = {"environment": {"kernel": "6.8"}, "settings": {"run.label": "new switch"}} if night >= 12 else {}
        our_run(folder / f"{night}", [drifted * chance.gauss(1, 0.03) for _ in range(10)], at=night * DAY, **changes)
    return list(steps_in(by_name(discover([folder]).runs)["checkpoint.write"], 5))


def test_steps_are_found_beside_what_changed_then(dlio, tmp_path):
    down, up = nightly(tmp_path / "runs", [10] * 12 + [8] * 10 + [11] * 8)
    assert (down.index, up.index, up.changes) == (12, 22, [])
    assert down.judgement.change_percent == pytest.approx(-20, abs=4)
    assert [change.name for change in down.changes] == ["run.label", "kernel"]
    assert dlio("report", "runs").status == 0
    assert "run.label: none to new switch" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_one_bad_night_are_no_step(tmp_path, seed):
    assert not nightly(tmp_path, [10] * 15 + [5] + [10] * 14, seed)
