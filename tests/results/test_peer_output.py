"""IOR's, mdtest's and old DLIO's output, in the shapes in which people keep it. The inputs are made here."""

import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.errors import InputError

COLUMNS = "access bw(MiB/s) IOPS Latency(s) block(KiB) xfer(KiB) open(s) wr/rd(s) close(s) total(s) iter"
WRITE = "write 3072.00 3000 0.001 1048576 1024.00 0.001 2.00 0.001 2.00 0"
OPTIONS = "api : POSIX\naccess : file-per-process\nsegments : 1\nnodes : 3\ntasks : 6\nrepetitions : 1"


def ior(flags="-w -e", rows=WRITE, ending=""):
    head = f"IOR-4.0.0: MPI Coordinated Test\nBegan : Tue Mar  3 09:00:00 2026\nCommand line : ior {flags}"
    return f"{head}\n\nOptions:\n{OPTIONS}\n\nResults:\nUsing Time Stamp 1\n\n{COLUMNS}\nWARNING: x\n{rows}\n{ending}"


def mdtest(*rates, between=""):
    head = "-- started at 03/03/2026 09:00:00 --\n\nmdtest-3.4.0 was launched with 4 total task(s) on 2 node(s)\n"
    tables = [
        f"{tasks} tasks, {tasks * 7} files\nSUMMARY rate: (of 1 iterations)\n   File creation : {f' {rate}' * 3} 0.0\n"
        "SUMMARY time: (of 1 iterations)\n   File creation : 0.5 0.5 0.5 0.0\n"
        for tasks, rate in enumerate(rates, start=1)
    ]
    return f'{head}Command line used: mdtest "-FCuw" "1MB"\n{between}{"".join(tables)}'


OLD_IOR = (
    "IOR-3.0.1: MPI Coordinated Test\nBegan: Tue Mar  3 09:00:00 2026\nCommand line used: ior -w -s 4\nSummary:\n"
    "\taccess             = single-shared-file\n\tclients            = 6 (2 per node)\n"
    "access bw(MiB/s) block(KiB) xfer(KiB) open(s) wr/rd(s) close(s) total(s) iter\nwrite 3072 1024 1024 0 2 0 2 0\n"
)
CSV = "access,bw(MiB/s),IOPS,Latency,block(KiB),xfer(KiB),open(s),wr/rd(s),close(s),total(s),numTasks,iter\n"
CSV += "write,3072.0,1,1,1024.0,1024.0,0,2,0,2.0,6,0\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "job.out").write_bytes(text.encode(errors="surrogateescape"))
        return discover([tmp_path / "job.out"])

    return read


@pytest.mark.parametrize(
    "text",
    [
        ior(),
        OLD_IOR,
        CSV,
        "module load \udcff\n" * 5000 + ior() + "job ended\n",
        "".join(f"[1,0]<stdout>:{line}\r\n" for line in ior().splitlines()),
        "".join(f"  0: {line}\n" for line in ior().splitlines()),
        "".join(f"Tue Mar  3 09:00:00 2026[1,0]<stdout>:{line}\n" for line in ior().splitlines()),
        "".join(f"2026-03-03T09:00:00.1234567Z {line}\n" for line in ior().splitlines()),
    ],
    ids=["no closing line", "3.0", "csv", "long log", "mpirun's tags", "srun's labels", "mpirun's times", "ISO times"],
)
def test_iors_rate_is_found(read, text):
    (run,) = read(text).runs
    assert (run.ranks, run.series["bandwidth.write"].aggregate) == (6, pytest.approx(3))


@pytest.mark.parametrize(
    ("flags", "is_synced"), [("-wFe", True), ("-w -O fsync=1", True), ("-w -O fsync=0", False), ("-w -ofile", False)]
)
def test_a_command_line_is_read_as_ior_reads_it(read, flags, is_synced):
    assert read(ior(flags)).runs[0].settings["bandwidth.fsync"] is is_synced


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (ior().replace("POSIX", "DUMMY"), "discard"),
        (mdtest(5).replace('"-FCuw"', '"-a" "dummy" "-FCuw"'), "discard"),
        (ior("-w -e --dryRun"), "discard"),
        (ior("-w").replace("POSIX", "MMAP"), "fsync_off"),
    ],
    ids=["IOR's dummy", "mdtest's dummy", "dry run", "mmap"],
)
def test_a_back_end_that_stored_nothing_is_refuted(read, text, reason):
    (run,) = read(text).runs
    assert (run.trust.level, run.trust.reasons) == ("refuted", [reason]) and reason in run.warning_codes


def test_a_run_that_broke_off_is_named_and_the_others_count(read):
    found = read(ior("-w -r") + ior() + mdtest(5))
    assert [run.summary.tool.name for run in found.runs] == ["IOR", "mdtest"]
    assert len(found.skipped) == 1 and "did not finish" in found.skipped[0] and "damaged" not in found.skipped[0]
    with pytest.raises(InputError, match="neither a summary"):
        read("some other program's log\n")


IOR_JSON = json.dumps(
    {
        "Version": "4.0.0",
        "Began": "Tue Mar  3 09:01:00 2026",
        "Command line": "ior -w -e",
        "tests": [
            {
                "Options": {"access": "file-per-process", "tasks": 6, "nodes": 3},
                "Results": [{"access": "write", "bwMiB": 1024.0, "blockKiB": 1024, "xferKiB": 1024, "totalTime": 1}],
            }
        ],
    },
    indent=2,
)


def rates_in(found):
    assert not found.skipped
    return sorted(series.aggregate for run in found.runs for series in run.series.values())


@pytest.mark.parametrize(
    "prefix",
    [
        "      ",
        "\t",
        "> ",
        "gpu-07: ",
        "{n:>4}\t",
        "[09:59:{n}] ",
        "[pod/ior-0/main] ",
        "2026-03-03T09:00:{n}.5Z stdout F ",
        "Mar  3 09:00:{n} gpu07 job[41]: ",
        "\x1b[32mbench_1  |\x1b[0m ",
    ],
)
def test_any_prefix_is_taken_off(read, prefix):
    lines = "\n".join([ior(), IOR_JSON, mdtest(5), CSV.replace("3072", "2048")]).splitlines()
    log = "\n".join((prefix.format(n=n) + line).rstrip() for n, line in enumerate(lines))
    assert rates_in(read(log)) == pytest.approx([1, 2, 3, 5])


def test_the_mixed_lines_of_two_hosts_are_two_runs(read):
    pairs = zip(ior().splitlines(), ior().replace("3072", "1024").splitlines(), strict=True)
    log = "".join(f"n1: {first}\nn2: {second}\n" for first, second in pairs)
    assert rates_in(read(log)) == pytest.approx([1, 3])
    with pytest.raises(InputError, match="fsync"):
        read("".join(f"n1: {line}\n" for line in ior().splitlines()) + "n9: WARNING: fsync(3) failed")


def test_decimal_commas_are_read(read):
    table = CSV.replace("3072.0,1,1,1024.0,1024.0,0,2,0,", "2560.5,1.0,1.0,1024.0,1024.0,0.0,2.0,0.0,")
    log = "\n".join([ior(), IOR_JSON.replace("1024.0", "1536.5"), mdtest("1234.567"), table])
    with_commas = re.sub(r"(?<![-.\d])(\d+)\.(\d+)(?![.\d])", r"\1,\2", log)
    assert rates_in(read(with_commas)) == pytest.approx([1536.5 / 1024, 2560.5 / 1024, 3, 1234.567])


@pytest.mark.parametrize("indent", [None, "\t"])
@pytest.mark.parametrize("sort_keys", [False, True])
def test_json_that_an_editor_formatted_is_read(read, indent, sort_keys):
    assert rates_in(read(json.dumps(json.loads(IOR_JSON), indent=indent, sort_keys=sort_keys))) == [1]


def saved_again(change=list, **style):
    csv.writer(text := io.StringIO(), **style).writerows(map(change, csv.reader(CSV.splitlines())))
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        saved_again(delimiter="\t"),
        saved_again(quoting=csv.QUOTE_ALL),
        saved_again(reversed).upper(),
        saved_again(lambda row: ["" if "access" in row else "0", *row], delimiter="\t"),
        saved_again(lambda row: ["", *(re.sub("[(/)]", ".", cell) for cell in row)], quoting=csv.QUOTE_ALL),
        "sep=;\n" + saved_again(delimiter=";").replace(".", ",").replace("3072", "3.072") + ";;;\n",
        saved_again(quoting=csv.QUOTE_ALL).replace("3072.0", "3,072"),
    ],
    ids=["tabs", "quotes", "order and case", "pandas", "R", "German", "thousands"],
)
def test_a_csv_that_was_saved_again_is_read(read, text):
    assert rates_in(read(text)) == pytest.approx([3])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (saved_again(delimiter=";").replace(".0", "").replace("3072", "3,072"), "3,072 may have decimals or thousands"),
        (saved_again(delimiter=";").replace("1024.0", "10.240.000"), "different decimal marks"),
        (CSV + "write,#REF!,1,1,1024.0,1024.0,0,2,0,2.0,6,1", "not a plain number"),
        (CSV + "write,10.0,1,1", "no whole row"),
        (CSV + "wrte,10.0,1,1,1024.0,1024.0,0,2,0,2.0,6,1", "no whole row"),
    ],
    ids=range(5),
)
def test_an_unclear_csv_is_not_guessed_at(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


@pytest.mark.parametrize("order", [1, -1])
def test_every_run_in_a_log_is_read_whatever_its_form(read, order):
    found = read("\n".join([ior(), IOR_JSON, mdtest(5), CSV.replace("3072", "2048")][::order]))
    rates = [series.aggregate for run in found.runs for series in run.series.values()]
    assert sorted(rates) == pytest.approx([1, 2, 3, 5]) and not found.skipped


@pytest.mark.parametrize(
    "line",
    [
        "WARNING: fsync(17) failed",
        "ior WARNING: fsync() failed.",
        "WARNING: msync() failed",
        "WARNING: write(17, 0x7f00, 4096) failed No space left on device",
        "WARNING: read(17, 0x7f00, 4096) returned EOF prematurely",
        "WARNING: too many retries -- aborting",
    ],
)
def test_a_failed_call_damages_iors_run_and_no_other(read, line):
    found = read(mdtest(5) + ior(rows=f"{line}\n{WRITE}") + mdtest(7))
    assert [run.summary.tool.name for run in found.runs] == ["mdtest", "mdtest"]
    assert len(found.skipped) == 1 and f"IOR reported: {line}" in found.skipped[0]


@pytest.mark.parametrize(
    "line",
    [
        "WARNING: unable to stat file /t/test-dir.0-0/mdtest_tree.0/file.mdtest.0.3",
        "WARNING: unable to create directory /t/test-dir.0-0/mdtest_tree.0/dir.mdtest.0.3",
        'WARNING: [RANK 001]: unlink() of file "/t/file.mdtest.1.3" failed',
        "WARNING: fsync(9) failed",
        "ERROR: verifying the data on read (3 errors)!",
    ],
)
def test_a_failed_call_damages_mdtests_run(read, line):
    found = read(ior() + mdtest(5, between=f"{line}\n"))
    assert len(found.runs) == 1 and f"mdtest reported: {line}" in found.skipped[0]


def test_a_warning_about_mdtests_own_folders_is_no_damage(read):
    assert len(read(mdtest(5, between="WARNING: unable to remove directory /t/test-dir.0-0\n")).runs) == 1


def test_the_worst_of_mdtests_tables_counts(read, dlio, tmp_path):
    runs = read(mdtest(900, 300, between=f"Nodemap: {'1' * 300_000}\n")).runs
    assert [(run.ranks, run.series["metadata.file_create"].mean) for run in runs] == [(1, 900), (2, 300)]
    assert (runs[1].summary.metadata.write_bytes, runs[1].summary.metadata.directory_per_rank) == (2**20, True)
    (tmp_path / "spec.yaml").write_text("create: 600 a second")
    assert dlio("accept", "job.out", "--spec", "spec.yaml").status == 1


def test_output_without_hosts_passes_no_line_per_host(read, dlio, tmp_path):
    read(CSV)
    for line, status in (("write: 2 GiB/s", 0), ("write: 2 GiB/s per host", 1)):
        (tmp_path / "spec.yaml").write_text(line)
        assert dlio("accept", "job.out", "--spec", "spec.yaml").status == status


@given(
    st.sampled_from([ior(), OLD_IOR, CSV, mdtest(1, 2)]), st.integers(0, 500), st.integers(0, 9), st.text(max_size=9)
)
def test_an_edited_output_is_read_or_refused(tmp_path_factory, text, place, length, insert):
    path = tmp_path_factory.getbasetemp() / "edited.txt"
    path.write_text(text[:place] + insert + text[place + length :])
    try:
        assert all(run.series for run in discover([path]).runs)
    except InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("hosts", [{"num_hosts": 1}, {}])
def test_mlperfs_first_layout_scores(dlio, tmp_path, hosts):
    (tmp_path / "run/configs").mkdir(parents=True)
    (tmp_path / "run/configs/config.yaml").write_text("workload: {model: resnet50, dataset: {record_length: 9}}")
    metric = {"train_au_percentage": [91.0], "train_throughput_samples_per_second": [70.0]}
    metric |= {"train_au_mean_percentage": 91.0, "train_throughput_mean_samples_per_second": 70.0}
    metric["train_io_mean_MB_per_second"] = 1.0
    times = {"start": "2024-01-01T00:00:00", "end": "2024-01-01T00:01:00"}
    (tmp_path / "run/summary.json").write_text(json.dumps({"num_accelerators": 2, "metric": metric} | times | hosts))
    done = dlio("score", ".")
    assert done.status == 0 and "resnet50" in done.out and "91" in done.out
