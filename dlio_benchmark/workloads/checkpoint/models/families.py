"""The tensors of the model families that are known, from the keys of their Hugging Face config.json."""

from collections.abc import Mapping
from typing import Any

from dlio_benchmark.config import fields
from dlio_benchmark.config.schema import MAX_EXPERTS, MAX_LAYERS, Model, TensorGroup

# These need no extra and take no time. Every other model is left to transformers, so add none here.
FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "deepseek_v3")
_BY_ARCHITECTURE = {f"{family.title().replace('_', '')}ForCausalLM": family for family in FAMILIES}

Shapes = dict[str, tuple[int, ...]]

_QWEN3_HEAD_DIM = 128
_LAYER = "model.layers.{layer}."


class Config:
    """Its methods raise a ValueError that names the key."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        names, model_type = keys.get("architectures"), str(keys.get("model_type"))
        architecture = str(names[0]) if names and isinstance(names, list) else ""
        self._keys, self.family = keys, _BY_ARCHITECTURE.get(architecture, model_type)
        self.label = f"{model_type!r:.50}" + (f" ({architecture:.60})" if architecture else "")
        # A family under another class, such as a reward model, which has another head.
        self.is_variant = self.family in FAMILIES and architecture not in ("", *_BY_ARCHITECTURE)
        self.is_written_out = self.family in FAMILIES and not self.is_variant

    def count(self, *names: str, default: int | None = None, least: int = 1, most: int = 2**31) -> int:
        """The value of the first of those names that is there."""
        for name in names:
            if self._keys.get(name) is not None:
                try:
                    return fields.whole(least, most)(self._keys[name])
                except ValueError as error:
                    raise ValueError(f"{name} is {self._keys[name]!r:.40}: {error}") from None
        if default is None:
            raise ValueError(f"{names[0]} is missing")
        return default

    def is_on(self, name: str, default: bool = False) -> bool:
        return default if self._keys.get(name) is None else fields.flag(self._keys[name])

    def numbers(self, name: str) -> tuple[int, ...]:
        return fields.list_of(fields.whole(0))(self._keys.get(name) or [])


def tensors_of(model: Model) -> tuple[TensorGroup, ...]:
    """Those that it lists, or else those of a Llama, or of a Mixtral if it has experts."""
    if model.tensors:
        return model.tensors
    shape = model.transformer
    keys = {
        "model_type": "mixtral" if shape.num_experts else "llama",
        "num_hidden_layers": model.num_layers,
        "intermediate_size": shape.ffn_hidden_size,
        "num_key_value_heads": shape.num_kv_heads,
        "num_local_experts": shape.num_experts,
        "head_dim": max(1, shape.hidden_size // shape.num_attention_heads),
        **{name: getattr(shape, name) for name in ("vocab_size", "hidden_size", "num_attention_heads")},
    }
    return tensors_from(Config(keys))


def tensors_from(config: Config) -> tuple[TensorGroup, ...]:
    hidden, layers = config.count("hidden_size"), tuple(range(config.count("num_hidden_layers", most=MAX_LAYERS)))
    embedding, sparse = (config.count("vocab_size"), hidden), _sparse_layers(config, layers)
    attention = _latent_attention(config) if config.family == "deepseek_v3" else _attention(config)
    norms: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    groups = [TensorGroup("model.embed_tokens.weight", embedding), *_in_layers(layers, norms | attention)]
    if dense := tuple(sorted(set(layers) - set(sparse))):
        has_bias = config.family == "llama" and config.is_on("mlp_bias")
        groups += _in_layers(dense, _feed_forward("mlp.", hidden, config.count("intermediate_size"), has_bias))
    if sparse:
        groups += _mixture(config, sparse)
    groups.append(TensorGroup("model.norm.weight", (hidden,)))
    return (*groups, *([] if config.is_on("tie_word_embeddings") else [TensorGroup("lm_head.weight", embedding)]))


def _in_layers(layers: tuple[int, ...], shapes: Shapes, experts: int = 0) -> list[TensorGroup]:
    return [TensorGroup(_LAYER + name, shape, layers, experts) for name, shape in shapes.items()]


def _linear(name: str, inputs: int, outputs: int, has_bias: bool = False) -> Shapes:
    weight: Shapes = {f"{name}.weight": (outputs, inputs)}
    return weight | {f"{name}.bias": (outputs,)} if has_bias else weight


def _feed_forward(prefix: str, hidden: int, inner: int, has_bias: bool = False) -> Shapes:
    return (
        _linear(f"{prefix}gate_proj", hidden, inner, has_bias)
        | _linear(f"{prefix}up_proj", hidden, inner, has_bias)
        | _linear(f"{prefix}down_proj", inner, hidden, has_bias)
    )


def _attention(config: Config) -> Shapes:
    family, hidden, heads = config.family, config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.count("head_dim", default=_QWEN3_HEAD_DIM if family == "qwen3" else max(1, hidden // heads))
    usual_heads = {"llama": heads, "mistral": 8, "mixtral": 8}.get(family)
    key_value = head_dim * config.count("num_key_value_heads", default=usual_heads)
    output_bias = family in ("llama", "qwen3", "qwen3_moe") and config.is_on("attention_bias")
    input_bias = output_bias or family == "qwen2" or (family == "qwen2_moe" and config.is_on("qkv_bias", True))
    shapes = _linear("self_attn.q_proj", hidden, heads * head_dim, input_bias)
    for name in ("k_proj", "v_proj"):
        shapes |= _linear(f"self_attn.{name}", hidden, key_value, input_bias)
    shapes |= _linear("self_attn.o_proj", heads * head_dim, hidden, output_bias)
    if family.startswith("qwen3"):
        shapes |= {"self_attn.q_norm.weight": (head_dim,), "self_attn.k_norm.weight": (head_dim,)}
    return shapes


def _latent_attention(config: Config) -> Shapes:
    hidden, heads, has_bias = (
        config.count("hidden_size"),
        config.count("num_attention_heads"),
        config.is_on("attention_bias"),
    )
    plain, rotary, value = map(config.count, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    if query_rank := config.count("q_lora_rank", default=0):
        shapes = _linear("q_a_proj", hidden, query_rank, has_bias) | {"q_a_layernorm.weight": (query_rank,)}
        shapes |= _linear("q_b_proj", query_rank, heads * (plain + rotary))
    else:
        shapes = _linear("q_proj", hidden, heads * (plain + rotary))
    latent = config.count("kv_lora_rank")
    shapes |= _linear("kv_a_proj_with_mqa", hidden, latent + rotary, has_bias) | {"kv_a_layernorm.weight": (latent,)}
    shapes |= _linear("kv_b_proj", latent, heads * (plain + value)) | _linear("o_proj", heads * value, hidden, has_bias)
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def _sparse_layers(config: Config, layers: tuple[int, ...]) -> tuple[int, ...]:
    """Those whose feed-forward part is a mixture of experts."""
    if config.family == "deepseek_v3":
        return layers[config.count("first_k_dense_replace", least=0) :]
    if config.family.endswith("_moe"):
        step, dense = config.count("decoder_sparse_step", default=1), set(config.numbers("mlp_only_layers"))
        return tuple(layer for layer in layers if (layer + 1) % step == 0 and layer not in dense)
    return layers if config.family == "mixtral" else ()


def _mixture(config: Config, layers: tuple[int, ...]) -> list[TensorGroup]:
    hidden = config.count("hidden_size")
    experts = config.count("n_routed_experts", "num_experts", "num_local_experts", most=MAX_EXPERTS)
    inner = config.count("intermediate_size" if config.family == "mixtral" else "moe_intermediate_size")
    shared = _linear("mlp.gate", hidden, experts)
    if config.family == "qwen2_moe":
        shared |= _feed_forward("mlp.shared_expert.", hidden, config.count("shared_expert_intermediate_size"))
        shared |= _linear("mlp.shared_expert_gate", hidden, 1)
    elif config.family == "deepseek_v3" and (count := config.count("n_shared_experts", default=1, least=0)):
        shared |= _feed_forward("mlp.shared_experts.", hidden, count * inner)
    return _in_layers(layers, shared) + _in_layers(
        layers, _feed_forward("mlp.experts.{expert}.", hidden, inner), experts
    )
