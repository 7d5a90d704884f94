"""Tiny models of recent decoder families, in the layout of their published checkpoints."""

import copy

import torch
import transformers

from tests import tiny

_TEXT = tiny._SHARED | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GROUPED = _ROUTED | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1}
_SHARED_EXPERT = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 24}
_LINEAR_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = _LINEAR_FIRST | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_PER_LAYER = {"vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 8}
_PER_LAYER |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "final_logit_softcapping": 3.0}
_PER_LAYER |= _WINDOWS | {"layer_types": _WINDOWS["layer_types"] * 2}
_GEMMA3 = _WINDOWS | {"query_pre_attn_scalar": 12}
_GEMMA4 = _PER_LAYER | {"global_head_dim": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 5.0, "llama_4_scaling_beta": 0.1}


def _mrope(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
    return {"rope_parameters": rope | {"mrope_section": list(sections)}}


TEXT_MODELS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": _ROUTED | {"num_experts": 4},
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "gemma2": _GEMMA3 | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA3,
    "gemma3n_text": _PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.9, 0.0] * 2},
    "gemma4_text": _WINDOWS
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "mistral": {"sliding_window": 6},
    "ministral": _WINDOWS,
    "ministral3": {"rope_parameters": _YARN | {"original_max_position_embeddings": 26}},
    "mixtral": _LOCAL,
    "gpt_oss": _WINDOWS
    | _LOCAL
    | {"intermediate_size": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "phi3": {"original_max_position_embeddings": 130},
    "smollm3": {"no_rope_layers": [1, 0]},
    "olmo2": {},
    "olmo3": _WINDOWS,
    "granitemoehybrid": _LINEAR_FIRST
    | _MAMBA
    | _LOCAL
    | {"shared_intermediate_size": 48, "logits_scaling": 2.0, "attention_multiplier": 0.25}
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "deepseek_v3": _GROUPED
    | {"first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "num_key_value_heads": 4},
    "glm4": {},
    "glm4_moe": _GROUPED,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5, "key_multiplier": 0.7},
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
    | {"num_hidden_layers": 4, "mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8}
    | {"n_groups": 2, "chunk_size": 16, "n_routed_experts": 4}
    | {"moe_shared_expert_intermediate_size": 24},
}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_LAYERS = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"num_position_embeddings": 4}
WRAPPERS = {
    "qwen3_5": (_DELTA_NET | _mrope(1, 1, 0), _QWEN_VISION),
    "qwen3_5_moe": (_DELTA_NET | _mrope(1, 1, 0) | _SHARED_EXPERT, _QWEN_VISION),
    "qwen3_vl": (_mrope(2, 1, 1), _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "gemma3": (_GEMMA3, _LAYERS),
    "gemma4": (_GEMMA4, _LAYERS | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, _LAYERS),
    "llama4": (
        _LOCAL
        | {"intermediate_size_mlp": 64, "no_rope_layers": [1, 0], "attention_chunk_size": 8}
        | {"floor_scale": 24},
        _LAYERS
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    ),
}
"""The settings of each one's text model, and of its vision tower."""
ALL = [*TEXT_MODELS, *WRAPPERS]


def config(family, **changes):
    """`changes` are to the text model."""
    if family in TEXT_MODELS:
        settings = _TEXT | TEXT_MODELS[family] | changes
    else:
        text, vision = WRAPPERS[family]
        settings = {"text_config": _TEXT | text | changes, "vision_config": vision}
        settings |= {"mm_tokens_per_image": 4} if family == "gemma3" else {}
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))


def auto_class(family):
    is_wrapper = family in WRAPPERS
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_wrapper else 'CausalLM'}")


def model(family, **changes):
    """With no weight at zero, since that would hide a term that is left out."""
    torch.manual_seed(0)
    built = auto_class(family).from_config(config(family, **changes), attn_implementation="eager")
    for parameter in built.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return built.eval()


def save(family, folder, dtype=torch.float32, **changes):
    built = model(family, **changes)
    for parameter in built.parameters():
        parameter.data = parameter.data.to(dtype)
    built.save_pretrained(folder)
    has_fixed_class = family in ("qwen2", "qwen3_5", "qwen3_5_moe")
    (tiny.qwen2_tokenizer() if has_fixed_class else tiny.tokenizer()).save_pretrained(folder)
    return folder


def load(family, folder):
    """The stock model. Of transformers' attention functions, only `eager` applies a soft-cap."""
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    return auto_class(family).from_pretrained(folder, **settings).eval()
