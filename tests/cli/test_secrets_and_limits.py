"""No secret is stored or echoed, and what the host denies us gives no traceback."""

import subprocess

import pytest
from support import SAMPLES, TINY, overrides

from dlio_benchmark.config.secrets import redact_arguments

OPTIONS = "storage.storage_options"
SECRETS = {
    f"{OPTIONS}.sse_customer_key": "LEAK1",
    f"{OPTIONS}.headers": "{Authorization:'Bearer LEAK2'}",
    f"{OPTIONS}.endpoint_url": "'http://u:LEAK/3@127.0.0.1:1?sig=LEAK4'",
    "mine.pin": "LEAK5",
    "run.flush_command": "true -pLEAK6 -u admin:LEAK7 PIN=7357 vm.drop_caches=3",
}


def test_only_what_is_public_is_recorded(runner):
    done = runner.checkpoints(
        settings=SECRETS | {"run.scale": 0.01, "run.label": "token: 5", f"{OPTIONS}.region": "north"}
    )
    settings = done.summary["settings"]
    assert (settings["run.label"], settings[f"{OPTIONS}.region"]) == ("token: 5", "north")
    assert settings["run.flush_command"] == "true REDACTED -u REDACTED REDACTED vm.drop_caches=3"
    assert "LEAK" not in done.out + done.err + "".join(
        path.read_text() for path in done.results.rglob("*.*") if path.is_file()
    )


@pytest.mark.parametrize(
    "words",
    [
        [f"workload.{OPTIONS}.pin=LEAK=("],
        [f"workload.{OPTIONS}.pin=", "LEAK"],
        [f"workload.{OPTIONS}=[LEAK]"],
        ["--pin", "LEAK"],
    ],
)
def test_a_mistake_does_not_echo_a_secret(dlio, words):
    assert "LEAK" not in dlio("plan", "workload=llama3_8b", *words).error(2)


@pytest.mark.parametrize("value", ["*LEAK", "a${LEAK", "${LEAK}"])
def test_a_broken_file_does_not_echo_a_secret(dlio, tmp_path, value):
    (tmp_path / "workload").mkdir()
    (tmp_path / "workload/w.yaml").write_text(f"storage:\n  storage_options:\n    pin: {value}\n")
    assert "LEAK" not in dlio("plan", "workload=w", "--config-dir", ".").error(2)


@pytest.mark.parametrize("line", ["'PIN=LEAK true'", "[true,-p,LEAK]"])
def test_a_first_word_that_is_no_program_is_not_echoed(runner, line):
    done = runner.checkpoints(settings={"run.flush_command": line})
    assert "LEAK" not in done.error(2, "run.flush_command") + done.out


def test_variables_for_the_job_are_not_recorded():
    assert redact_arguments(["++hydra.job.env_set.PIN=1", "hydra.run.dir=r"]) == [
        "++hydra.job.env_set.PIN=REDACTED",
        "hydra.run.dir=r",
    ]


def shell(line, folder):
    return subprocess.run(["bash", "-c", line], cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    "line", ["{} --junit >/dev/full", "mkdir g; cd g; rmdir ../g; {}", "ulimit -v 200000; {}", "{}/" + "x" * 300]
)
def test_trouble_is_never_taken_for_a_regression(tmp_path, line):
    done = shell(line.format(f"dlio compare {SAMPLES}/result-v1 {SAMPLES}/result-v1"), tmp_path)
    assert done.returncode == 2 and "error:" in done.stderr and "Traceback" not in done.stderr


def test_a_run_outlives_its_terminal(tmp_path):
    keys = TINY | {"run.scale": 0.001, "checkpoint.num_checkpoints_write": 2, "checkpoint.num_checkpoints_read": 1}
    job = f"dlio_benchmark workload=llama3_8b {' '.join(overrides(keys))} hydra.run.dir=r"
    assert shell(f"{job} 2>&1 | true; exit ${{PIPESTATUS[0]}}", tmp_path).returncode == 0
    assert (tmp_path / "r/summary.json").exists()


def test_a_missing_flush_command_is_refused_before_the_run(runner):
    runner.checkpoints(settings={"run.flush_command": "no-such-program"}).error(2, "no-such-program")
    assert not runner.data.exists()
