"""A tiny config of each family. Windows and RoPE's original lengths are short enough to matter."""

import json
from copy import deepcopy

import numpy as np
import torch
import transformers

from tests.support.checkpoints import byte_tokenizer

IDS = (np.arange(80) * 37 % 59 + 3).tolist()
LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
HEAD, WINDOW = {"head_dim": 16}, {"sliding_window": 7}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = {**MOE, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 24, "v_head_dim": 16}
MLA |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24}
DELTA = {**HEAD, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": [LINEAR, FULL]}
DELTA_MOE = {**DELTA, **MOE, "num_experts": 4, "shared_expert_intermediate_size": 24}
GAINS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4}
GAINS |= {"logits_scaling": 2.0, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
GEMMA = {**HEAD, **WINDOW, "query_pre_attn_scalar": 16}
GEMMA4 = {**HEAD, **WINDOW, "global_head_dim": 32, "final_logit_softcapping": 3.0}
NEMOTRON = {**HEAD, **SHARED, "moe_shared_expert_intermediate_size": 24, "mamba_num_heads": 4}
NEMOTRON |= {"mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
LLAMA4 = {**HEAD, "intermediate_size": 16, "intermediate_size_mlp": 64, "num_local_experts": 4}
INDEXER = {"index_topk": 18, "index_head_dim": 16, "index_n_heads": 16}
"""With fewer heads many scores are 0, and transformers has no rule for such ties."""
QWEN4 = {"hc_lowrank": 8, "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 12}
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
DEEPSEEK4 = {**WINDOW, **INDEXER, "index_topk": 3, "head_dim": 32, "num_key_value_heads": 1}
DEEPSEEK4 |= {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "num_hash_layers": 1}
DEEPSEEK4 |= {"intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16}
QWEN_VISION = {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
PLAIN_VISION = {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXTRAL = {**PLAIN_VISION, "model_type": "pixtral", "head_dim": 8}


def rope(theta, kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def yarn(theta, factor, **more):
    scaled = rope(theta, "yarn", factor=factor, original_max_position_embeddings=16, **more)
    return scaled | {"max_position_embeddings": int(16 * factor)}


def text(model_type, *groups, **settings):
    values = {name: x for group in (SMALL, *groups, settings) for name, x in group.items()}
    return lambda: transformers.AutoConfig.for_model(model_type, **deepcopy(values))


def tower(model_type, language, vision):
    return lambda: transformers.AutoConfig.for_model(
        model_type, text_config=language().to_dict(), vision_config=deepcopy(vision)
    )


MROPE = rope(1e3, partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
MISTRAL_YARN = yarn(1e3, 8.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
LONG = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.0, 2.0, 8.0]}
LONGROPE = rope(1e3, "longrope", partial_rotary_factor=0.75, **LONG)
LONGROPE |= {"original_max_position_embeddings": 16, "max_position_embeddings": 128}
GEMMA3_ROPE = {
    LOCAL: {"rope_type": "default", "rope_theta": 1e2},
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
}
OLMO_ROPE = {LOCAL: rope(5e5)["rope_parameters"], FULL: yarn(5e5, 8.0)["rope_parameters"]}

# fmt: off
FAMILIES = {
    "phi-3": text("phi3", WINDOW),
    "phi-4-mini": text("phi3", LONGROPE, tie_word_embeddings=True),
    "smollm3": text("smollm3", no_rope_layer_interval=2),
    "qwen2.5-vl": tower("qwen2_5_vl", text("qwen2_5_vl_text", rope(1e3, mrope_section=[2, 1, 1])), QWEN_VISION),
    "qwen3-yarn": text("qwen3", HEAD, yarn(1e3, 8.0)),
    "qwen3-moe": text("qwen3_moe", HEAD, MOE, num_experts=4, norm_topk_prob=True),
    "qwen3-moe-dense-layer": text("qwen3_moe", HEAD, MOE, WINDOW, num_experts=4, mlp_only_layers=[0], use_sliding_window=True),
    "qwen3-vl": tower("qwen3_vl", text("qwen3_vl_text", HEAD, rope(1e3, mrope_section=[4, 2, 2])), QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3-next": text("qwen3_next", DELTA_MOE),
    "qwen3.5": tower("qwen3_5", text("qwen3_5_text", DELTA, MROPE), QWEN_VISION),
    "qwen3.5-moe": tower("qwen3_5_moe", text("qwen3_5_moe_text", DELTA_MOE, MROPE), QWEN_VISION),
    "qwen4": tower("qwen4", text("qwen4_text", DELTA, MROPE, QWEN4), QWEN_VISION),
    "qwen4-moe": text("qwen4_moe_text", DELTA_MOE, QWEN4, indexer_compress_ratio=3, hc_count=3, output_gate_type="sigmoid"),
    "gemma-2": text("gemma2", GEMMA, attn_logit_softcapping=0.5, final_logit_softcapping=3.0),
    "gemma-3": tower("gemma3", text("gemma3_text", GEMMA, num_hidden_layers=6, intermediate_size=16, num_attention_heads=2, rope_parameters=GEMMA3_ROPE), PLAIN_VISION),
    "gemma-3-scaled": text("gemma3_text", HEAD, WINDOW, layer_types=[FULL, LOCAL]),
    "gemma-4-e": tower("gemma4", text("gemma4_text", GEMMA4, num_hidden_layers=4, intermediate_size=16, layer_types=[LOCAL, FULL] * 2, vocab_size_per_layer_input=64, hidden_size_per_layer_input=8, num_kv_shared_layers=2, use_double_wide_mlp=True), None),
    "gemma-4-moe": text("gemma4_text", GEMMA4, layer_types=[LOCAL, FULL], hidden_size_per_layer_input=0, attention_k_eq_v=True, num_key_value_heads=4, num_global_key_value_heads=2, enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=16),
    "gpt-oss": text("gpt_oss", HEAD, WINDOW, yarn(1e3, 8.0, truncate=False), intermediate_size=32, num_local_experts=4, num_experts_per_tok=2),
    "gpt-oss-clamped": text("gpt_oss", HEAD, WINDOW, intermediate_size=32, num_local_experts=4, num_experts_per_tok=2, swiglu_limit=0.3),
    "llama-4": text("llama4_text", LLAMA4, no_rope_layer_interval=2, interleave_moe_layer_step=2),
    "llama-4-chunked": text("llama4_text", LLAMA4, no_rope_layer_interval=2, attention_chunk_size=12, floor_scale=5, num_experts_per_tok=2),
    "ministral-3": tower("mistral3", text("ministral3", HEAD, MISTRAL_YARN), PIXTRAL),
    "mistral-small-4": tower("mistral3", text("mistral4", MLA, SHARED, MISTRAL_YARN), PIXTRAL),
    "deepseek-v3": text("deepseek_v3", MLA, SHARED, yarn(1e3, 8.0, mscale=0.7, mscale_all_dim=0.7), first_k_dense_replace=1, n_routed_experts=8, n_group=4, topk_group=2),
    "deepseek-v3-no-query-latent": text("deepseek_v3", MLA, SHARED, first_k_dense_replace=1, q_lora_rank=None, rope_interleave=False, attention_bias=True, n_shared_experts=2, norm_topk_prob=False),
    "deepseek-v3.2": text("deepseek_v32", MLA, SHARED, INDEXER, yarn(1e3, 8.0, mscale=1.0, mscale_all_dim=1.0), first_k_dense_replace=1),
    "deepseek-v4": text("deepseek_v4", DEEPSEEK4, yarn(1e3, 8.0), num_hidden_layers=3, compress_ratios=[0, 4, 128], swiglu_limit=0.5),
    "deepseek-v4-short-groups": text("deepseek_v4", DEEPSEEK4, layer_types=[HCA, CSA], compress_rates={CSA: 3, HCA: 12}, hc_mult=2, hc_sinkhorn_iters=1, mlp_bias=True, scoring_func="sigmoid"),
    "glm-4.5": text("glm4_moe", HEAD, SHARED, attention_bias=True, use_qk_norm=True),
    "glm-4.7-flash": text("glm4_moe_lite", MLA, SHARED),
    "glm-5": text("glm_moe_dsa", MLA, SHARED, INDEXER, num_hidden_layers=3, first_k_dense_replace=2, index_topk_pattern="FSF"),
    "minimax-m2": text("minimax_m2", HEAD, rotary_dim=8, intermediate_size=16, num_local_experts=4, num_experts_per_tok=2),
    "nemotron-3": text("nemotron_h", NEMOTRON, routed_scaling_factor=2.5, num_hidden_layers=4),
    "nemotron-3-latent": text("nemotron_h", NEMOTRON, moe_latent_size=16, mlp_bias=True, use_bias=True, time_step_limit=[0.5, 0.9], num_hidden_layers=4),
    "granite-4-h": text("granitemoehybrid", GAINS, intermediate_size=16, num_local_experts=4, shared_intermediate_size=24, layer_types=[LINEAR, FULL], position_embedding_type="nope"),
    "granite-4-dense": text("granitemoehybrid", GAINS, num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=64, layer_types=[LINEAR, FULL], mamba_n_groups=2, position_embedding_type="rope"),
    "granite-4-attention": text("granitemoehybrid", GAINS, num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=48, layer_types=[FULL] * 2, position_embedding_type="rope"),
    "lfm2": text("lfm2", layer_types=["conv", FULL], block_multiple_of=16),
    "lfm2-biased": text("lfm2", full_attn_idxs=[0], conv_bias=True, conv_L_cache=2, block_auto_adjust_ff_dim=False),
    "olmo-3": text("olmo3", WINDOW, layer_types=[LOCAL, FULL], rope_parameters=OLMO_ROPE, max_position_embeddings=128),
}
# fmt: on


def network(name, **changes):
    """No norm, bias or gate keeps a value that hides it, and float16 holds every weight."""
    config = FAMILIES[name]()
    config.get_text_config().update(changes)
    is_tower = "text_config" in config.sub_configs
    kind = (
        transformers.AutoModelForImageTextToText if is_tower else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for tensor in {x.data_ptr(): x for x in model.state_dict().values()}.values():
        if tensor.is_floating_point():
            tensor.copy_(((tensor + 0.12 * torch.randn_like(tensor)) * 64).round() / 64)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            table.random_(config.n_routed_experts)
    return model.eval().requires_grad_(False)


def save(folder, model, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def leave_defaults_out(folder):
    """Drops each setting that transformers would assume, as its older releases did in a tower."""
    whole = json.loads((folder / "config.json").read_text())
    own = whole.get("text_config", whole)
    usual = json.loads(transformers.AutoConfig.for_model(own["model_type"]).to_json_string(False))
    for name in own.keys() - {"model_type"}:
        if name in usual and own[name] == usual[name]:
            del own[name]
    (folder / "config.json").write_text(json.dumps(whole))
    return folder
