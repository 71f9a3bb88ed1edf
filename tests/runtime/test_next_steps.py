"""What a run says at its end, and what `dlio --help` shows first."""

from hypothesis import given
from hypothesis import strategies as st

from dlio_benchmark.cli.dlio import COMMANDS
from dlio_benchmark.notices import REMEDIES, Notice
from dlio_benchmark.runtime.next_steps import next_steps


def codes_in(text):
    return [line.partition("[")[2].partition("]")[0] for line in text.splitlines() if "warning [" in line]


def test_a_folder_in_memory_is_one_cause_and_gives_one_warning(runner, tmpfs):
    done = runner.checkpoints(2, 2, {"checkpoint.checkpoint_folder": tmpfs, "run.scale": 0.5})
    assert [code for code in codes_in(done.out) if code != "other_cpu_load"] == ["in_memory"]
    assert codes_in(done.err) == ["scaled"]
    assert {"in_memory", "cached_reads", "small_data", "scaled"} <= done.warnings.keys()
    assert all(code in done.out for code in done.warnings)
    assert set(codes_in((done.results / "dlio.log").read_text())) == done.warnings.keys()


def test_a_reason_for_doubt_comes_before_what_was_seen_and_that_before_routine():
    codes = ["small_data", "shared_file_system", "rate_step", "rate_step", "held_back"]
    steps = next_steps([Notice(code, str(place)) for place, code in enumerate(codes)], ["held_back"], [])
    assert [notice.finding for notice in steps.shown] == ["4", "2", "0"] and steps.other_codes == ["shared_file_system"]


@given(st.lists(st.sampled_from(sorted(REMEDIES)), min_size=1, max_size=12))
def test_one_to_three_are_shown_and_none_is_lost(codes):
    steps = next_steps([Notice(code, "") for code in codes], codes[-1:], [])
    assert 1 <= len(steps.shown) <= 3
    assert sorted([notice.code for notice in steps.shown] + steps.other_codes) == sorted(set(codes))


def test_the_help_starts_with_the_four_questions_and_lists_every_command(dlio):
    start, rest = dlio("--help").out.split("\n\n", 2)[1:]
    assert start.count("?") == rest.count("?") == 4
    assert sorted(line.split()[0] for line in rest.splitlines() if line.startswith("  ")) == sorted(COMMANDS)
