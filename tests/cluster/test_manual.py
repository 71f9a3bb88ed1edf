"""The commands of the README and of the four question pages work as they are shown."""

import re
from importlib.metadata import metadata

import pytest
from manual import Example, examples_in, faults_of, run_examples
from mounts import require
from support import TESTS

QUESTIONS = ("how-fast-is-it", "why-is-it-slow", "did-it-get-worse", "is-it-enough")
PAGES = [TESTS.parent / "README.md", *(TESTS.parent / f"docs/{name}.md" for name in QUESTIONS)]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.mark.cluster
@pytest.mark.paced
@each_page
def test_the_examples_work(page):
    require("mfsmaster")
    examples = examples_in(page)
    for example, (output, status) in zip(examples, run_examples(examples), strict=True):
        assert not faults_of(example, output, status), f"$ {example.command}\n{output}"


@each_page
def test_ci_runs_the_other_commands_itself_and_the_extras_exist(page):
    text, script = page.read_text(), (TESTS.parent / ".ci/run").read_text()
    for block in re.findall(r"(?s)```sh\n(.*?)```", text):
        for line in block.splitlines():
            assert re.search(rf"(?m)^{re.escape(line.partition('#')[0].strip())}\b", script), line
    extras = {name for names in re.findall(r'"\.\[(.*?)\]"', text) for name in names.split(",")}
    assert extras <= set(metadata("dlio_benchmark").get_all("Provides-Extra")) and examples_in(page)


def test_figures_may_differ_but_not_an_answer():
    example = Example("", "", ["A slow host: client3 [slow_host]", "Verdict: regressed (threshold 5%)"], [1])
    assert not faults_of(example, "A slow host: client2 [slow_host]\nVerdict: regressed (threshold 10%)", 1)
    assert len(faults_of(example, "A slow host: client3 [slow_server]\nVerdict: regressed (threshold 5%)", 1)) == 1
    assert len(faults_of(example, "", 0)) == 3


def test_a_limit_may_or_may_not_be_reached_within_a_budget():
    example = Example("", "", ["one host  10.99 MiB/s  not reached"], [0])
    assert not faults_of(example, "one host  10.93 MiB/s  11.24 MiB/s", 0)
    assert not faults_of(example, "one host  not known  not known", 0)
    assert faults_of(example, "the storage  10.93 MiB/s  not reached", 0)
