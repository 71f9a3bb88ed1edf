"""A secret is hidden wherever text leaves the program, and nothing else is."""

import json
import shlex
import shutil
import string
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES

from dlio_benchmark.config.redact import forget_all, redact, redact_text
from dlio_benchmark.config.secrets import redact_arguments, redact_command, redact_settings

SMALL = {"run.scale": 0.01}
SECRET = "hunter2pw"
URL = f"az://container/path?sig={SECRET}"


@pytest.fixture(autouse=True)
def nothing_remembered():
    forget_all()
    yield
    forget_all()


def all_text(done):
    return done.out + done.err + "".join(path.read_text() for path in done.results.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "words",
    [
        ["ab", "--switch-a", "true", "--switch-b", f"true --password '{SECRET}"],
        ["ab", "--switch-a=true", f'--switch-b=true admin "{SECRET}'],
        ["tune", "--over", f"storage.storage_options.key={SECRET},"],
        ["plan", "workload=llama3_8b", "workload.run.flush_command=true", SECRET],
        ["plan", "workload=llama3_8b", "workload.storage.storage_options.key=", f"{SECRET}=="],
        ["plan", "workload=llama3_8b", f"workload.storage.storage_options.key={SECRET},2"],
        ["plan", "workload=llama3_8b", f"workload.streaming.threads=http://me:{SECRET}{'x' * 60}@127.0.0.1"],
        ["score", URL],
    ],
    ids=lambda words: words[-1][:40],
)
def test_a_refusal_shows_no_secret(dlio, words):
    message = dlio(*words).error(2, "REDACTED")
    assert SECRET not in message


def test_an_unknown_flag_is_named_without_its_value(dlio):
    assert SECRET not in dlio("plan", "workload=llama3_8b", f"-p{SECRET}").error(2, "-p")


@pytest.mark.parametrize(
    "setting",
    [{"run.flush_command": f"'\"true --password {SECRET}\"'"}, {"checkpoint.checkpoint_folder": URL}],
    ids=["quoted twice", "signed URL"],
)
def test_a_refused_run_shows_no_secret(runner, setting):
    done = runner.checkpoints(settings=setting)
    assert done.error(2, "REDACTED") and SECRET not in all_text(done)


def test_a_number_in_a_command_is_not_recorded(runner):
    done = runner.checkpoints(reads=0, settings=SMALL | {"run.flush_command": "true admin 987654321"})
    assert done.summary["settings"]["run.flush_command"] == "true REDACTED REDACTED"
    assert "987654321" not in all_text(done)


def test_what_a_flush_command_prints_is_redacted(runner):
    script = runner.folder / "flush"
    script.write_text('#!/bin/sh\necho "cannot log in as $1 to $2 with $MY_TOKEN" >&2; exit 3')
    script.chmod(0o755)
    settings = SMALL | {"run.flush_command": f"{script} admin:{SECRET} /mnt/test"}
    done = runner.checkpoints(settings=settings, env={"MY_TOKEN": "/abcdefgh"})
    assert done.status == 1 and "cannot log in as REDACTED to /mnt/test with REDACTED" in done.err


def test_what_a_switch_prints_is_redacted():
    from dlio_benchmark.experiments.switch import _run

    assert _run(f"sh -c 'echo no $0; exit 4' {SECRET}", 60) == "exited with status 4 (no REDACTED)"


@pytest.mark.slow
def test_a_secret_from_a_file_is_hidden_in_every_file_of_a_run(runner):
    """Here it turns up in a path, which messages and results would otherwise show whole."""
    (runner.folder / "workload").mkdir()
    text = f"defaults: [llama3_8b, _self_]\nstorage: {{storage_options: {{session_token: {SECRET}}}}}"
    (runner.folder / "workload/w.yaml").write_text(text)
    reference = "${workload.storage.storage_options.session_token}"
    settings = {"checkpoint.checkpoint_folder": f"data/{reference}", "run.label": reference, "run.metrics_file": "m"}
    for command, status in (("true", 0), ("false", 1)):
        done = runner.checkpoints(
            settings=SMALL | settings | {"run.flush_command": command}, extra=["workload=w", "--config-dir", "."]
        )
        assert done.status == status and (runner.data / SECRET).is_dir()
        assert SECRET not in all_text(done) + (runner.folder / "m").read_text()


def test_a_traceback_is_redacted():
    code = (
        "import os; from dlio_benchmark.cli.program import exit_status_of;"
        "exit_status_of('dlio', lambda: int(os.environ['MY_TOKEN']), 1)"
    )
    done = subprocess.run(["env", f"MY_TOKEN={SECRET}", sys.executable, "-c", code], capture_output=True, text=True)
    assert "Traceback" in done.stderr and "'REDACTED'" in done.stderr and SECRET not in done.stderr


@pytest.mark.parametrize(
    ("words", "made"),
    [
        (["baseline", "save", "b", "run"], "baselines/b.baseline.json"),
        pytest.param(["report", "run"], "report.html", marks=pytest.mark.slow),
    ],
)
def test_a_secret_in_an_older_result_is_not_passed_on(dlio, tmp_path, words, made):
    summary = shutil.copytree(SAMPLES / "result-v1", tmp_path / "run") / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"command": f"dlio_benchmark a={URL}"}))
    assert dlio(*words).status == 0
    text = (tmp_path / made).read_text()
    assert "path?REDACTED" in text and SECRET not in text


def test_json_keeps_a_figure_that_equals_a_secret(dlio, monkeypatch):
    words = ["plan", "workload=llama3_8b", "--ranks", 8, "--json"]
    clean = dlio(*words).json
    monkeypatch.setenv("MY_TOKEN", str(clean["size_bytes"]))
    assert dlio(*words).json["size_bytes"] == clean["size_bytes"]


ORDINARY = [
    "/mnt/test/checkpoints/global_epoch1_step1: 1,048,576 bytes in 0.987654321 s, 1048576 on storage01",
    "/data/token=5/benchmark/what?.pt s3://bucket/a:b@c/what? http://127.0.0.1:9000/bucket me@host:/export",
    "dlio_benchmark workload=llama3_8b workload.reader.pin_memory=true: checkpoint 3 of 10",
    "Give it again: workload.storage.storage_options.secret_access_key=VALUE",
    '<td>http://127.0.0.1:9000</td><td class="pass">me@host</td>',
]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_stays(text):
    redact_settings({"mine": {"kind": "checkpoint", "size": 1048576, "password": "benchmark", "pin": 987654321}})
    redact_command("ssh storage01 flush /mnt/test/checkpoints 1048576")
    assert redact_text(text) == text


# The marks show any leak of either end, however the middle is quoted or escaped.
SECRETS = st.text(string.ascii_letters + string.digits + string.punctuation + " é", min_size=2, max_size=30).map(
    lambda middle: f"Zq7{middle}Xw9"
)
PLACES = [
    lambda secret: ["--switch-a", f"tool admin {secret}"],
    lambda secret: [f"--switch-b=tool --password {shlex.quote(secret)}"],
    lambda secret: [f"workload.run.flush_command=tool -u admin:{secret}"],
    lambda secret: [f"++workload.storage.storage_options.anything={secret}"],
    lambda secret: ["--a", f"workload.mine.anything={secret}"],
    lambda secret: [f"hydra.job.env_set.X={secret}"],
    lambda secret: [f"workload.storage.endpoint_uris=[http://me:{secret}@127.0.0.1:1]"],
    lambda secret: ["--api-key", secret],
]


@given(SECRETS, st.sampled_from(ORDINARY))
def test_any_secret_in_any_argument_is_hidden_however_it_is_echoed(secret, ordinary):
    for place in PLACES:
        forget_all()
        words = place(secret)
        echoes = [*redact_arguments(words), f"bad value {words[-1]!r}.", f"{words[-1]}: cannot start"]
        shown = redact(echoes)
        assert not any(mark in text for text in shown for mark in ("Zq7", "Xw9")), shown
        assert redact(shown) == shown and redact_text(ordinary) == ordinary
