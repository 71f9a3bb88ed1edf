"""The two promises: what a release offered still works, and what it stored still opens.

New fields and flags are welcome. No old one may go, or change its type.
"""

import json

import pytest
import scenarios
from scenarios import GOLDEN, shape_of

RECORDED = json.loads((GOLDEN / "commands.json").read_text())

# These follow the machine, or the luck of one run.
MAY_BE_NULL = ("cached_fraction", "striping", "break_even_change_fraction", ".ok")
MAY_BE_NULL += ("rank_shift",)  # a setting that is not given; the changelog has the upgrade step
ANY_NUMBER = ("usable_cpus",)


def broken(old, new):
    """The paths of an old shape that a new one has lost or changed."""
    faults = []
    for path, types in old.items():
        found, allowed = new.get(path), set(types)
        if path.endswith(MAY_BE_NULL):
            allowed = allowed | {"null"} | (found or set() if allowed == {"null"} else set())
        if path.endswith(ANY_NUMBER):
            allowed |= {"int", "float"}
        if not found or not found <= allowed:
            faults.append(f"{path} was {sorted(types)}, and is now {sorted(found) if found else 'gone'}")
    return faults


def test_a_lost_or_changed_field_is_noticed():
    old = shape_of({"kept": 1.5, "lost": 1, "list": [{"changed": 1}]})
    faults = broken(old, shape_of({"kept": 2.5, "list": [{"changed": "1"}], "new": None}))
    assert [fault.split()[0] for fault in faults] == ["$.lost", "$.list[].changed"]


@pytest.mark.parametrize("name", scenarios.RUNS)
@pytest.mark.slow
def test_a_run_still_writes_every_field(tmp_path, name):
    old = {path.name: json.loads(path.read_text()) for path in (GOLDEN / "results" / name).iterdir()}
    new = scenarios.run(name, tmp_path)
    # Which tier a restart reads from is a value, though it stands as a key.
    old_shape = {path: types for path, types in shape_of(old).items() if "tiering.restart_mean_seconds." not in path}
    assert broken(old_shape, shape_of(new)) == []


@pytest.mark.parametrize("command", scenarios.COMMANDS)
@pytest.mark.slow
def test_a_command_still_opens_old_results_and_prints_every_field(tmp_path, dlio, command):
    scenarios.lay_out_inputs(tmp_path)
    done = dlio(*command.split())
    assert done.status == RECORDED[command]["status"] and "damaged" not in done.err
    # JUnit called an inconclusive metric skipped, which a CI system shows as a pass. It is now an error.
    old = {path.replace("].skipped", "].error"): types for path, types in RECORDED[command]["shape"].items()}
    if command.startswith(("compare results/incremental ", "compare results/tiered")):
        # An interval could always be null. It is here, since one run a side of unlike checkpoints shows no noise.
        old["$.metrics[].interval_percent"] = ["null"]
        old = {path: types for path, types in old.items() if not path.endswith("interval_percent[]")}
    assert broken(old, shape_of(scenarios.parsed(command, done.out))) == []


@pytest.mark.parametrize("program", scenarios.PROGRAMS)
@pytest.mark.slow
def test_a_program_still_has_every_flag(runner, program):
    name, *command = program.split()
    text = runner.start(name, [*command, "--help"]).finish().out
    assert set(RECORDED[program]["flags"]) <= set(scenarios.flags_in(text))
