"""Models as they are published: configs that transformers builds, and folders with more in them than the model."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import overrides

from dlio_benchmark.config import limits
from dlio_benchmark.config.schema import Model, Parallelism
from dlio_benchmark.workloads.checkpoint.models import building
from dlio_benchmark.workloads.checkpoint.models.grouping import grouped, layer_count
from dlio_benchmark.workloads.checkpoint.models.shares import WEIGHTS, Shares

NAMES = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(4)]
WEIGHT = np.zeros((256, 256), "f2")
MODEL = dict.fromkeys(NAMES, WEIGHT)
KIMI_K2 = {
    "model_type": "kimi_k2",
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2048,
    "intermediate_size": 18432,
}
GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12}
GPT2_PARAMETERS = 124_439_808  # with the head, which is tied to the embedding, counted once
TEXT = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def needs_transformers(test):
    return pytest.mark.slow(pytest.mark.skipif(not building.can_build(), reason="needs the models extra")(test))


@pytest.fixture
def plan(dlio, tmp_path):
    """Plans a folder. Each file is given by its name: JSON, or else a safetensors file's arrays."""

    def run(files, *flags, source="."):
        for name, content in files.items():
            if name.endswith(".json"):
                (tmp_path / name).write_text(json.dumps(content))
            else:
                save_file(content, tmp_path / f"{name}.safetensors")
        return dlio("plan", "workload=llama3_8b", f"workload.run.model_from={source}", "--ranks", 8, "--json", *flags)

    return run


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setattr(building, "find_spec", lambda name: None)


def index(files):
    return {"model.safetensors.index.json": {"weight_map": dict(zip(NAMES, files, strict=False))}}


def in_each_layer(**parts):
    return {name.replace("weight", part): array for name in NAMES for part, array in parts.items()}


def test_a_known_architecture_under_another_type_needs_no_extra(plan, no_extra):
    assert plan({"config.json": KIMI_K2}).json["parameters"] == 1_026_408_209_408


def test_a_written_family_starts_no_builder(plan, monkeypatch):
    monkeypatch.setattr(building, "can_build", lambda: True)
    monkeypatch.setattr(building, "_run_builder", lambda text: pytest.fail("that takes seconds"))
    assert plan({"config.json": KIMI_K2}).status == 0


def test_without_the_extra_the_remedy_names_it(plan, no_extra):
    plan({"config.json": GPT2}).error(2, "gpt2", ".[models]", "folder")


def test_a_family_under_another_class_still_works_without_the_extra(plan, no_extra):
    config = TEXT | {"model_type": "llama"}
    plain = plan({"config.json": config}).json["parameters"]
    assert plan({"config.json": config | {"architectures": ["LLaMAForCausalLM"]}}).json["parameters"] == plain


def test_the_index_decides_which_files_belong(plan):
    shards = {f"model-{number:05}-of-00002": {NAMES[number]: WEIGHT} for number in range(3)}
    files = shards | index(f"{name}.safetensors" for name in shards) | {"model-00001-of-00009": {"old": WEIGHT}}
    assert plan(files | {"config.json": {"model_type": "gpt_oss"}}).json["parameters"] == 196_608


def test_an_index_that_a_conversion_left_is_passed_over(plan):
    assert plan({"model": MODEL} | index(["gone.safetensors"])).json["parameters"] == 262_144


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (index(["model.safetensors", "b.safetensors"]) | {"model": MODEL}, "only 1 of its 2 shards are there: b."),
        (index(["../model.safetensors"]), "outside its folder"),
        (index([7]), "no weight_map"),
        ({"encoder": MODEL, "ema": MODEL}, "several sets of weights (ema, encoder)"),
        ({"optimizer": MODEL}, "neither a config.json nor"),
        ({"config.json": {"model_type": "gemma2"}}, "gives no sizes"),
        ({"config.json": GPT2 | {"n_layer": 5_000_000}}, "n_layer is 5000000: expected at most 10,000"),
        ({"config.json": {"text_config": TEXT | {"num_local_experts": 10**7}}}, "expected at most 100,000"),
    ],
)
def test_a_bad_folder_is_refused(plan, files, words):
    plan(files).error(2, words)


@pytest.mark.parametrize("name", ["model", "weights"])
@pytest.mark.parametrize("other", ["consolidated", "optimizer", "adapter_model"])
def test_a_second_copy_or_an_optimizer_is_not_added_in(plan, name, other):
    files = {name: MODEL, other: {"other.name": WEIGHT}, "config.json": {"model_type": "mistral3"}}
    assert plan(files).json["parameters"] == 262_144


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        ("gptq", {"qweight": ((32, 256), "i4"), "qzeros": ((2, 32), "i4"), "g_idx": (256, "i4")}),
        ("awq", {"qweight": ((256, 32), "i4"), "scales": ((2, 256), "f2")}),
        ("mxfp4", {"w_blocks": ((256, 8, 16), "u1"), "w_scales": ((256, 8), "u1")}),
        ("fp8", {"weight": ((256, 256), "f2"), "weight_scale_inv": ((2, 2), "f4")}),
    ],
)
def test_packed_weights_count_as_parameters(plan, method, parts):
    config = {"model_type": "gemma2", "quantization_config": {"quant_method": method, "bits": 4}}
    arrays = in_each_layer(**{part: np.zeros(*kind) for part, kind in parts.items()})
    assert plan({"model": arrays, "config.json": config}).json["parameters"] == 262_144


def test_another_packing_is_refused_by_name(plan, no_extra):
    files = {"model": in_each_layer(weight=np.zeros((32768, 1), "u1"))}
    plan(files).error(2, "quantized", "up_proj.weight")
    config = GPT2 | {"quantization_config": {"quant_method": "bitsandbytes"}}
    plan(files | {"config.json": config}).error(2, "quantized with bitsandbytes", ".[models]")


def test_fused_experts_and_layers_are_dealt_out():
    layer = {"mlp.experts.up": (4, 6, 5), "mlp.experts.up_bias": (4, 5), "mlp.router": (4, 6), "conv": (4, 1, 3)}
    shapes = {f"text.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    groups = grouped(shapes | {f"vision.blocks.{number}.w": (1,) for number in range(9)})
    model = Model(num_layers=layer_count(groups), tensors=groups, parallelism=Parallelism(1, 2, None, 0, 2))
    last = {piece.name: piece.shape for piece in Shares.of(model, 2).pieces(3, WEIGHTS)}
    assert last == {
        f"text.layers.1.mlp.experts.{expert}.{name}": shape
        for expert in (2, 3)
        for name, shape in (("up", (6, 5)), ("up_bias", (5,)))
    }


@pytest.mark.parametrize(
    ("keys", "is_named"),
    [
        ({"workload": "llama3_8b", "workload.model.type": "transformers"}, True),
        ({"workload": "llama3_8b", "workload.model.type": "llm"}, True),
        ({"workload": "llama3_8b", "workload.model.type": "Transformer"}, False),
        ({"workload": "unet3d_h100", "workload.model.type": "cnn", "workload.workflow.checkpoint": True}, False),
    ],
)
def test_a_misspelt_type_is_named(dlio, keys, is_named):
    warnings = dlio("plan", *(f"{key}={value}" for key, value in keys.items()), "--ranks", 8, "--json").json["warnings"]
    assert any("model.type" in warning["message"] for warning in warnings) == is_named


@needs_transformers
def test_nothing_of_the_models_is_run_and_nothing_is_logged(tmp_path):
    for name in ("own", "torch", "transformers"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')")
    config = GPT2 | {
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "someone/kernel",
        "bos_token_id": 10**6,  # transformers warns of it
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    program = "import sys; del sys.path[0]; from dlio_benchmark.cli.dlio import main; sys.exit(main())"
    words = ["plan", "workload=llama3_8b", "workload.run.model_from=.", "--ranks", "8", "--json"]
    done = subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stderr, json.loads(done.stdout)["parameters"]) == ("", GPT2_PARAMETERS)
    assert not (tmp_path / "ran").exists()


@needs_transformers
def test_another_packing_is_counted_from_the_config(plan):
    config = GPT2 | {"model_type": "renamed", "architectures": ["GPT2LMHeadModel"]}
    files = {"model": in_each_layer(weight=np.zeros((8, 1), "u1")), "config.json": config}
    assert plan(files).json["parameters"] == GPT2_PARAMETERS


@needs_transformers
def test_a_family_with_another_head_is_built(plan):
    config = TEXT | {"model_type": "llama"}
    plain = plan({"config.json": config}).json["parameters"]
    scorer = plan({"config.json": config | {"architectures": ["LlamaForSequenceClassification"]}})
    assert scorer.json["parameters"] == plain - 101 * 48 + 2 * 48


@needs_transformers
def test_a_multimodal_mixture_is_written_as_planned(plan, runner):
    import torch
    import transformers

    vision = {"depth": 6, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48}
    parts = {"text_config": TEXT | {"num_experts": 6, "moe_intermediate_size": 20}, "vision_config": vision}
    keys = {"run.model_from": "config.json", "model.parallelism.expert": 2, "model.parallelism.zero_stage": 1}
    planned = plan({"config.json": {"model_type": "qwen3_vl_moe"} | parts}, *overrides(keys), "--ranks", 2).json
    with torch.device("meta"):
        model = transformers.Qwen3VLMoeForConditionalGeneration(transformers.Qwen3VLMoeConfig(**parts))
    assert planned["parameters"] == sum(each.numel() for each in model.parameters())
    section = runner.checkpoints(settings=keys, ranks=2).summary["checkpointing"]
    assert section["load"]["verified"] and section["size_bytes"] == 14 * planned["parameters"]


@needs_transformers
@pytest.mark.parametrize(
    ("changes", "words"), [({"model_type": "novel"}, "does not know it"), ({"n_head": 7}, "divisible")]
)
def test_what_transformers_cannot_build_is_refused_with_the_cause(plan, changes, words):
    plan({"config.json": GPT2 | changes}).error(2, words, "config.json")


@needs_transformers
@pytest.mark.parametrize(("name", "most"), [("MODEL_BUILD_SECONDS", 1), ("MODEL_BUILD_BYTES", 2**28)])
def test_a_build_that_runs_away_is_stopped(plan, monkeypatch, name, most):
    monkeypatch.setattr(limits, name, limit := replace(getattr(limits, name), most=most))
    config = GPT2 | ({"n_layer": 10_000} if name == "MODEL_BUILD_SECONDS" else {"num_labels": 10**9})
    plan({"config.json": config}).error(2, str(limit))
