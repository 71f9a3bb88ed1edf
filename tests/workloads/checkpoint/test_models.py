"""Models from their config.json, the ranks' shares of them, and what their checkpoints cost."""

import json
import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import SAMPLES, files_in, overrides

from dlio_benchmark.config.schema import Model, Parallelism
from dlio_benchmark.workloads.checkpoint.models.families import FAMILIES, Config, tensors_from
from dlio_benchmark.workloads.checkpoint.models.shares import OPTIMIZER, WEIGHTS, Shares

GIB = 2**30
SMALL = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 20,
    "pad_token_id": 0,
}
OF_FAMILY = {
    "mixtral": {"num_local_experts": 6},
    "qwen2_moe": {"num_experts": 6, "shared_expert_intermediate_size": 28, "decoder_sparse_step": 2},
    "qwen3_moe": {"num_experts": 6, "mlp_only_layers": [1]},
    "deepseek_v3": {
        "n_routed_experts": 6,
        "n_shared_experts": 2,
        "first_k_dense_replace": 2,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
    },
}
VARIATIONS = [
    {},
    {"tie_word_embeddings": True, "head_dim": 16, "attention_bias": True, "mlp_bias": True, "q_lora_rank": None},
]


def config_of(family, **changes):
    return {"model_type": family} | SMALL | OF_FAMILY.get(family, {}) | changes


@pytest.fixture
def plan(dlio, tmp_path):
    def run(config, *flags, ranks=8):
        if isinstance(config, dict):
            (tmp_path / "config.json").write_text(json.dumps(config))
        source = "config.json" if isinstance(config, dict) else config
        return dlio(
            "plan", "workload=llama3_8b", f"workload.run.model_from={source}", "--ranks", ranks, "--json", *flags
        )

    return run


@pytest.mark.slow
@pytest.mark.parametrize("changes", VARIATIONS, ids=["plain", "varied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_are_those_that_transformers_makes(family, changes, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = config_of(family, **changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    assert sum(group.parameters for group in tensors_from(Config(config))) == sum(
        each.numel() for each in model.parameters()
    )


def test_the_shipped_mixture_of_experts(dlio):
    planned = dlio("plan", "workload=mixtral_8x7b", "--json").json
    assert (planned["parameters"], planned["size_bytes"]) == (46_702_792_704, 14 * 46_702_792_704)
    assert planned["per_rank"]["least_bytes"] < planned["per_rank"]["most_bytes"]
    in_fp8 = dlio("plan", "workload=mixtral_8x7b", "workload.model.model_datatype=fp8", "--json").json
    assert in_fp8["size_bytes"] == 13 * 46_702_792_704
    dlio("plan", "workload=mixtral_8x7b", "--ranks", 12).error(2, "multiple of 8")


@given(st.sampled_from(FAMILIES), *[st.integers(1, 3)] * 4, st.integers(0, 3), st.sampled_from([1, 0.3]))
def test_the_ranks_save_every_value_once(family, tensor, pipeline, expert, copies, stage, scale):
    groups = tensors_from(Config(config_of(family)))
    model = Model(num_layers=5, tensors=groups, parallelism=Parallelism(tensor, pipeline, None, stage, expert))
    shares, rows, shapes = Shares.of(model, expert * copies, scale), defaultdict(list), {}
    for rank in range(tensor * pipeline * expert * copies):
        for part in (WEIGHTS, OPTIMIZER):
            pieces = list(shares.pieces(rank, part))
            assert shares.size_bytes(rank, part) == sum(len(piece.rows) * piece.row_bytes for piece in pieces)
            for piece in pieces:
                rows[piece.name] += piece.rows
                shapes[piece.name] = piece.whole_shape
    assert all(sorted(rows[name]) == list(range(shape[0])) for name, shape in shapes.items())
    assert sum(map(math.prod, shapes.values())) == pytest.approx(
        4 * scale * sum(each.parameters for each in groups), rel=0.1 * (scale < 1)
    )


def test_any_other_model_is_read_from_its_headers(plan, tmp_path):
    plan({"model_type": "novel"}).error(2, "novel", "folder")
    arrays = {f"blocks.{layer}.experts.{expert}.w": np.zeros((3, 5), "f2") for layer in range(2) for expert in range(4)}
    save_file(arrays, tmp_path / "model-00001-of-00002.safetensors")
    plan(".").error(2, "only 1 of its 2 shards")
    save_file(
        {"embed": np.zeros((7, 5), "f2"), "scale": np.zeros((), "f4")}, tmp_path / "model-00002-of-00002.safetensors"
    )
    assert plan(".", "workload.model.parallelism.expert=4").json["parameters"] == 8 * 15 + 35 + 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_hidden_layers": 10**9}, "at most"),
    ],
)
def test_a_bad_config_is_refused(plan, changes, words):
    plan(config_of("llama", **changes)).error(2, words, "config.json")


def test_an_unknown_key_is_warned_of_first(dlio):
    assert dlio("plan", "workload=llama3_8b", "workload.model.flavour=3").out.startswith("warning [unknown_key]")


def test_a_run_writes_what_was_planned_and_can_be_verified(runner, dlio, plan):
    keys = {"run.model_from": "config.json", "model.parallelism.expert": 2, "model.parallelism.zero_stage": 1}
    planned = plan(config_of("deepseek_v3"), *overrides(keys), ranks=2).json
    assert runner.checkpoints(settings=keys, ranks=2).summary["checkpointing"]["load"]["verified"]
    assert sum(files_in(runner.data).values()) == planned["size_bytes"] == 14 * planned["parameters"]
    (runner.folder / "config.json").unlink()
    assert dlio("verify", runner.data).status == 0


def test_a_version_2_manifest_still_opens(dlio):
    assert dlio("verify", SAMPLES / "checkpoint-v2").out.startswith("ok")
    assert dlio("verify", SAMPLES / "checkpoint-v3").status == 0
