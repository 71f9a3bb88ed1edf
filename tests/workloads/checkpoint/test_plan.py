import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import settings_of

from dlio_benchmark.config.load import load_settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.workloads.checkpoint.plan import make_plan

GIB = 2**30
SMALL = {"hidden_size": 96, "ffn_hidden_size": 250, "vocab_size": 1001, "num_attention_heads": 6, "num_kv_heads": 2}


def plan_of(ranks, layers=3, mode="default", scale=1, model=None, **parallelism):
    model = {"type": "transformer", "num_layers": layers, "transformer": SMALL, "parallelism": parallelism} | (
        model or {}
    )
    return make_plan(load_settings({"model": model, "checkpoint": {"mode": mode}, "run": {"scale": scale}})[0], ranks)[
        0
    ]


def layout(plan):
    return dict(file for rank in range(plan.ranks) for file in plan.files_of(rank))


def sharded(kind, size, replicas, shards):
    return {f"zero_pp_rank_{d}_mp_rank_{m}_{kind}_states.pt": size for d in range(replicas) for m in range(shards)}


def layers(sizes, shards):
    return {f"layer_{layer}-model_{m}_model_states.pt": size for layer, size in sizes.items() for m in shards}


# What DLIO 3.0.2 wrote for these shapes.
@pytest.mark.parametrize(
    ("plan", "files"),
    [
        (plan_of(4, tensor=2, zero_stage=3), sharded("model", 241632, 2, 2) | sharded("optim", 1453536, 2, 2)),
        (plan_of(4, tensor=2, zero_stage=0), sharded("model", 483264, 1, 2) | sharded("optim", 2901312, 1, 2)),
        (
            plan_of(4, tensor=2, zero_stage=2),
            {f"model_{m}_model_states.pt": 483264 for m in (0, 1)} | sharded("optim", 1453536, 2, 2),
        ),
        (
            plan_of(8, 5, tensor=2, pipeline=2, zero_stage=1),
            layers({0: 96096, 1: 96960, 2: 96960, 3: 96960}, (0, 1))
            | layers({4: 96960, 5: 96960, 6: 96096, 7: 192}, (2, 3))
            | sharded("optim", 1019952, 2, 4),
        ),
        (
            plan_of(4, 6, "subset", tensor=2, pipeline=4, zero_stage=1, data=2),
            layers({0: 96096, 1: 96960, 2: 96960}, (0, 1))
            | layers({3: 96960, 4: 96960}, (2, 3))
            | sharded("optim", 585432, 1, 4),
        ),
        (
            plan_of(
                4,
                5,
                tensor=2,
                pipeline=2,
                zero_stage=1,
                model={
                    "type": "cnn",
                    "model_size_bytes": 30001,
                    "optimization_groups": [1000, 333],
                    "layer_parameters": [5001, 70],
                },
            ),
            layers(dict.fromkeys((1, 2, 3), 2535), (0, 1))
            | layers(dict.fromkeys((4, 5), 2535), (2, 3))
            | {f"model_states-{rank}.pt": 30001 for rank in range(4)}
            | sharded("optim", 3999, 1, 4),
        ),
    ],
    ids=["zero3", "zero0", "zero2", "pipelined", "subset", "hand-given"],
)
def test_names_and_bytes_are_dlios(plan, files):
    assert layout(plan) == files


@pytest.mark.parametrize(
    ("name", "ranks", "size_bytes", "files", "optimizer_bytes"),
    [
        ("llama3_8b", 8, 112_425_623_552, 16, 12_045_637_632),
        ("llama3_70b", 64, 978_406_572_032, 128, 13_103_482_368),
        ("llama3_405b", 512, 5_682_508_791_808, 1544, 9_513_171_840),
        ("llama3_1t", 1024, 16_564_174_094_592, 2072, 13_865_244_924),
    ],
)
def test_full_sizes(name, ranks, size_bytes, files, optimizer_bytes):
    settings, notices = settings_of(name)
    plan, more = make_plan(settings, ranks)
    assert (plan.size_bytes, plan.file_count, plan.files_of(0)[-1].size_bytes) == (size_bytes, files, optimizer_bytes)
    assert (plan.mode, notices, more) == ("full", [], [])


@pytest.mark.parametrize(
    ("name", "data", "gib"),
    [
        ("llama3_70b", 8, 113.90151596069336),
        ("llama3_405b", 2, 98.54466915130615),
        ("llama3_1t", 2, 143.72388169169426),
    ],
)
def test_subset_sizes(name, data, gib):
    plan, notices = make_plan(settings_of(name, {"checkpoint.mode": "subset", "model.parallelism.data": data})[0], 8)
    assert (plan.size_bytes / GIB, plan.mode, notices[0].code) == (gib, "subset", "subset")


@pytest.mark.parametrize("ranks", range(2, 8))
def test_8b_is_spread_when_mlpstorage_sends_a_data_parallelism_of_one(ranks):
    plan, notices = make_plan(
        settings_of("llama3_8b", {"checkpoint.mode": "subset", "model.parallelism.data": 1})[0], ranks
    )
    assert plan.size_bytes == pytest.approx(112_425_623_552, rel=1e-4)
    assert (plan.file_count, [notice.code for notice in notices]) == (2 * ranks, ["data_parallelism_raised"])


@st.composite
def shapes(draw):
    stage, tensor, data = draw(st.integers(0, 3)), draw(st.integers(1, 4)), draw(st.integers(1, 4))
    pipeline = 1 if stage == 3 else draw(st.integers(1, 4))
    ways = {"tensor": tensor, "pipeline": pipeline, "zero_stage": stage}
    return {"ranks": tensor * pipeline * data, "layers": draw(st.integers(pipeline, 9)), **ways}


@given(shapes())
def test_the_totals_are_those_of_the_files_and_no_name_is_used_twice(shape):
    plan = plan_of(**shape)
    assert (plan.size_bytes, plan.file_count) == (sum(layout(plan).values()), len(layout(plan)))


@given(shapes())
def test_sharding_keeps_the_whole_model(shape):
    assert plan_of(**shape).size_bytes == pytest.approx(plan_of(1, shape["layers"]).size_bytes, rel=0.1)


@given(shapes(), st.integers(2, 1000))
def test_scaling_keeps_the_layout(shape, factor):
    expected = {name: max(1, size // factor) for name, size in layout(plan_of(**shape)).items()}
    assert layout(plan_of(**shape, scale=1 / factor)) == expected


@given(shapes(), st.data())
def test_a_subset_is_the_first_ranks_of_the_full_job(shape, data):
    full, ranks = plan_of(**shape), data.draw(st.integers(1, shape["ranks"]))
    subset = plan_of(**shape | {"ranks": ranks}, mode="subset", data=full.data_parallel)
    assert [subset.files_of(rank) for rank in range(ranks)] == [full.files_of(rank) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"ranks": 408, "layers": 126, "tensor": 8, "pipeline": 32}, "256 or 512"),
        ({"ranks": 3, "tensor": 8}, "Run on 8 ranks"),
        ({"ranks": 2, "pipeline": 2, "zero_stage": 3}, "cannot be pipelined"),
        ({"ranks": 2, "mode": "subset"}, "needs model.parallelism.data"),
        ({"ranks": 2, "data": 4}, "needs 4 ranks"),
        ({"ranks": 2, "layers": 0}, "empty"),
        ({"ranks": 2000, "layers": 10000, "tensor": 1000, "pipeline": 2, "zero_stage": 1}, "2,000,000 files"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(InputError, match=words):
        plan_of(**arguments)


def test_dlio_plan_needs_neither_mpi_nor_numpy_nor_io(runner):
    arguments = ["plan", "workload=llama3_1t", "--ranks", 1024, "--hosts", 128, "--host-memory", "512GiB"]
    done = runner.dlio(*arguments, "--accelerator", "h100", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    rules = {rule["id"]: rule for rule in done.json["rules"]}
    assert (done.json["size_bytes"], done.json["files"]) == (16_564_174_094_592, 2072)
    assert (done.json["space_needed_bytes"], done.json["cache_flush_required"]) == (165_641_740_945_920, True)
    assert done.json["per_host"]["ranks"] == 8 < done.json["per_host"]["ranks_that_fit"]
    assert "18 TB" in rules["4.3.3"]["message"] and "15,427 GiB" in rules["4.3.3"]["message"]
    assert rules["4.3.4"]["ok"] and "not about host RAM" in rules["4.3.4"]["message"]
    assert "mpi4py" not in done.err and "numpy" not in done.err and not list(runner.folder.iterdir())
    assert "15,426.59 GiB" in runner.dlio(*arguments).out


@pytest.mark.parametrize(
    ("arguments", "broken"),
    [
        ("--ranks 8 --hosts 1 --host-memory 16GiB", set()),
        ("--ranks 8 --hosts 4 --host-memory 16GiB", {"4.3.1", "4.6.2"}),
        ("--ranks 1 --accelerator h100", {"4.3.4", "4.6.1"}),
        ("--ranks 1 --accelerator b200", {"4.6.1"}),
        ("workload.checkpoint.fsync=false", {"4.3.2", "4.6.3"}),
        ("workload.streaming.verify=none", {"4.6.3"}),
        ("workload.run.scale=0.5", {"4.3.3", "4.6.3"}),
        ("workload.checkpoint.num_checkpoints_read=3", {"4.6.3", "4.7.1"}),
        (
            "workload=llama3_70b workload.checkpoint.mode=subset workload.model.parallelism.data=8 --ranks 8",
            {"4.3.5", "4.6.1"},
        ),
    ],
)
def test_rules(dlio, arguments, broken):
    rules = dlio("plan", "workload=llama3_8b", *arguments.split(), "--json").json["rules"]
    assert {rule["id"] for rule in rules if rule["ok"] is False} == broken
