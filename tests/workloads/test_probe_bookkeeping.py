"""What a probe asks of the shared folder on a rank that leads nothing."""

import re
import shutil
from collections import Counter

import pytest


@pytest.fixture
def calls_of_rank_1(runner):
    """Each call by name within the folder, as (call, path)."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")

    def run(line):
        script = 'exec strace -f --seccomp-bpf -y -o "trace.$OMPI_COMM_WORLD_RANK" -e trace=%file "$@"'
        done = runner.dlio(*line.split(), launcher=["mpirun", "-n", 2, "--bind-to", "none", "sh", "-c", script, "-"])
        assert done.status == 0, done.err
        found = re.findall(r'^\d+ +(\w+)\((?:\w+<([^>]*)>, )?"([^"]+)"', (runner.folder / "trace.1").read_text(), re.M)
        paths = [(call, str(runner.folder / folder / name)) for call, folder, name in found]
        return [(call, path.rpartition("/")[2]) for call, path in paths if path.startswith(str(runner.data))]

    return run


@pytest.mark.parametrize(("layout", "own", "most"), [("-F", "f.00000001", 3), ("", "f", 1)], ids=["own", "shared"])
def test_a_writer_touches_only_its_file(calls_of_rank_1, layout, own, most):
    names = Counter(name for _, name in calls_of_rank_1(f"ior -w -k -o data/f {layout}"))
    assert names.keys() <= {own, "data"} and 0 < names[own] <= most


def test_an_item_costs_few_calls_and_the_file_system_is_asked_once(calls_of_rank_1):
    calls = calls_of_rank_1("mdtest -n 20 -F -w 100 -e 100 -d data")
    items = Counter(name for _, name in calls if name.startswith("file."))
    assert items.keys() == {f"file.1.{number}" for number in range(20)} and max(items.values()) <= 8
    assert not [call for call, name in calls if call == "statfs" or "manifest" in name]
