"""The tiny models of record_checkpoints.py. Every window and original context is shorter than its prompt."""

import transformers

VOCAB, BOS, EOS = 288, 257, 258
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
# llama.cpp takes some families' width to be that of their heads together.
WIDE = SIZES | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = SIZES | {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": None}
SMALL_WIDE = SMALL | {"hidden_size": 64}
SHORT = {"original_max_position_embeddings": 64}
TIED = {"tie_word_embeddings": True}
SLIDING, FULL = "sliding_attention", "full_attention"

GRANITE_SCALES = {
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.0625,
    "residual_multiplier": 0.6,
    "logits_scaling": 6.0,
}
DELTA_NET = {
    "layer_types": ["linear_attention", FULL],
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "num_position_embeddings": 4}
OTHER_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4}


def rope(kind, base, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **settings}}


def mrope():
    return rope("default", 1e4, partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)


def configs():
    return _dense() | _experts() | _gemma() | _near_llama()


def _dense():
    granite = WIDE | GRANITE_SCALES | TIED
    no_mamba = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 2}
    no_mamba |= {"shared_intermediate_size": 64, "position_embedding_type": "rope"}
    qwen35 = SIZES | DELTA_NET | mrope() | {"mtp_num_hidden_layers": 1}
    return {
        "granite3": transformers.GraniteConfig(**granite, **rope("default", 1e4)),
        "granite4": transformers.GraniteMoeHybridConfig(**granite, **no_mamba, **rope("default", 1e4)),
        "llama2": transformers.LlamaConfig(**SIZES | {"num_key_value_heads": 4}, **rope("linear", 1e4, factor=2.0)),
        "llama3": transformers.LlamaConfig(
            **SIZES, **TIED, **rope("llama3", 500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
        ),
        "qwen2": transformers.Qwen2Config(**WIDE, **rope("default", 1e6)),
        "qwen3": transformers.Qwen3Config(**SIZES, **TIED, **rope("yarn", 1e3, factor=4.0, **SHORT)),
        "qwen35": transformers.Qwen3_5Config(text_config=qwen35, vision_config=QWEN_TOWER),
    }


def _experts():
    local = {"num_local_experts": 4, "num_experts_per_tok": 2}
    granite = SMALL_WIDE | GRANITE_SCALES | TIED | local
    qwen = SMALL | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 96}
    hybrid = qwen | DELTA_NET | {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 64}
    gpt_oss = SMALL | local | {"sliding_window": 12}
    return {
        "mixtral": transformers.MixtralConfig(**SMALL, **local),
        "granitemoe": transformers.GraniteMoeConfig(**granite),
        "granitemoeshared": transformers.GraniteMoeSharedConfig(**granite, shared_intermediate_size=64),
        "qwen3moe": transformers.Qwen3MoeConfig(**qwen, norm_topk_prob=True),
        "qwen35moe": transformers.Qwen3_5MoeConfig(text_config=hybrid | mrope(), vision_config=QWEN_TOWER),
        "qwen3next": transformers.Qwen3NextConfig(**hybrid, **rope("default", 1e4, partial_rotary_factor=0.5)),
        # llama.cpp always rounds the ends of YaRN's ramp, and the published models do not.
        "gptoss": transformers.GptOssConfig(**gpt_oss, **rope("yarn", 1e3, factor=4.0, truncate=True, **SHORT)),
        "gptoss_mxfp4": transformers.GptOssConfig(**gpt_oss, **rope("yarn", 1e3, factor=4.0, truncate=False, **SHORT)),
    }


def _gemma():
    def ropes(kind, **settings):
        full = {"rope_type": kind, "rope_theta": 1e3, **settings}
        return {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 1e4}, FULL: full}}

    # The converter drops Gemma's padding rows.
    gemma = SMALL | {"sliding_window": 12, "vocab_size": EOS + 1}
    gemma3 = gemma | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32}
    gemma4 = gemma | {"global_head_dim": 64, "final_logit_softcapping": 8.0, "vocab_size_per_layer_input": EOS + 1}
    sharing = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    sharing |= {"layer_types": [SLIDING, FULL] * 2, "hidden_size_per_layer_input": 32}
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    experts |= {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0, "intermediate_size": 64}
    experts |= {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    return {
        "gemma3": transformers.Gemma3Config(
            text_config=gemma3 | ropes("linear", factor=8.0), vision_config=OTHER_TOWER, mm_tokens_per_image=4
        ),
        **{
            name: transformers.Gemma4TextConfig(**gemma4 | more, **ropes("proportional", partial_rotary_factor=0.25))
            for name, more in {"gemma4": sharing, "gemma4moe": experts}.items()
        },
    }


def _near_llama():
    growth = {"factor": 16.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
    growth |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
    ministral = SMALL | {"model_type": "ministral3"} | rope("yarn", 1e3, **growth)
    factors = {"short_factor": [1 + pair / 20 for pair in range(12)], "long_factor": [1.0 + pair for pair in range(12)]}
    long_rope = rope("longrope", 1e4, partial_rotary_factor=0.75, **factors)
    lfm2 = SMALL_WIDE | {"layer_types": ["conv", FULL]}
    lfm2moe = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1}
    lfm2moe |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 64}
    return {
        "mistral3": transformers.Mistral3Config(
            text_config=ministral, vision_config=OTHER_TOWER | {"head_dim": 8}, tie_word_embeddings=False
        ),
        "phi3": transformers.Phi3Config(**SMALL_WIDE, **SHORT, **long_rope),
        "phi3_window": transformers.Phi3Config(**SMALL_WIDE, sliding_window=12),
        "smollm3": transformers.SmolLM3Config(**SMALL | {"num_hidden_layers": 4}),
        "lfm2": transformers.Lfm2Config(**lfm2 | {"intermediate_size": 80}, block_multiple_of=32),
        "lfm2moe": transformers.Lfm2MoeConfig(**lfm2 | lfm2moe),
    }
