"""A tiny random checkpoint of any model type of transformers, with its default settings."""

import copy
import inspect

import numpy as np
import torch
import transformers

SIZES = {
    256: "vocab_size vocab_size_per_layer_input",
    128: "intermediate_size n_inner ffn_dim decoder_ffn_dim dff d_ff ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim "
    "input_embedding_size output_embedding_size",
    32: "head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank "
    "v_head_dim hidden_size_per_layer_input kv_channels swa_head_dim global_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window window_size "
    "rotary_dim attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts n_group "
    "num_kv_shared_layers",
    1: "topk_group first_k_dense_replace num_dense_layers",
}
LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IDS, OTHER_IDS = (np.arange(40) * 37 % 200 + 3).tolist(), [7, 0, 90, 201, 55]
LOCAL, FULL = "sliding_attention", "full_attention"
INKLING = {"unpadded_vocab_size": 256, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
INDEXER = {"index_head_dim": 32, "index_n_heads": 2}
SPECIAL = {
    "cohere_compass_text": {"rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": INDEXER | {"shared_experts_intermediate_size": 32},
    "gemma3n_text": {
        "layer_types": [LOCAL, FULL] * 2,
        "activation_sparsity_pattern": [0.9, 0.0] * 2,
        "num_hidden_layers": 4,
    },
    "gemma4_text": {"layer_types": [LOCAL, FULL] * 2, "num_hidden_layers": 4},
    "gemma4_unified_text": {"layer_types": [LOCAL, FULL] * 2, "num_hidden_layers": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "helium": {"head_dim": 16},
    "inkling2_loop_text": INKLING
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1},
    "inkling2_text": INKLING,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 2, "num_hidden_layers": 4},
    "longcat_flash": {"head_dim": 16, "num_layers": 2, "num_hidden_layers": 4},
    "mamba2": {"n_groups": 1},
    "reformer": {"axial_pos_embds_dim": (32, 32)},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_hidden_layers": 8},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_hidden_layers": 4},
    "zaya": {"num_experts_per_tok": 1},
}
"""By model type, the settings that the tables above get wrong."""


def shrunken(kind, layers=4, **more):
    """The config. Only sizes differ from the defaults, and windows are short enough to matter."""
    config_class = transformers.CONFIG_MAPPING[kind]
    return config_class(**_settings(config_class, layers) | more)


def _settings(config_class, layers):
    known = {x: y.default for x, y in inspect.signature(config_class).parameters.items()}
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(LAYERS.split(), layers) | TOKENS | {"is_decoder": True}
    settings = {name: size for name, size in sizes.items() if name in known}
    if "kv_lora_rank" in known:
        settings.pop("head_dim", None)
        settings |= {"num_key_value_heads": 4}
    if known.get("sliding_window") is None:
        settings.pop("sliding_window", None)
    for name in config_class.sub_configs:
        if name.endswith(("text_config", "vision_config", "audio_config")):
            settings[name] = _tower(config_class, name, layers if "text" in name else 1)
    return settings | copy.deepcopy(SPECIAL.get(config_class.model_type, {}))


def _tower(config_class, name, layers):
    default = getattr(config_class(), name)
    return default and {"model_type": default.model_type, **_settings(type(default), layers)}


def save(config, folder):
    """Saves a random model, and gives it. No norm, bias or gate keeps a value that hides it."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        empty = auto.from_config(copy.deepcopy(config), attn_implementation="eager")
    if empty.num_parameters() > 30e6:
        raise ValueError(f"{empty.num_parameters():,} parameters are left")
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for tensor in {x.data_ptr(): x for x in model.state_dict().values()}.values():
        if tensor.is_floating_point():
            tensor += 0.08 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def logits(model, ids):
    return model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def distance(got, want):
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def worst_error(ours, theirs):
    """The greatest relative error of a prefill, of a mixed batch and of a decode step."""
    first, second = logits(theirs, IDS), logits(theirs, OTHER_IDS)
    prefill = ours.step((0, 0, IDS[:35]))
    mixed = ours.step((2, 0, OTHER_IDS[:4]), (0, 35, IDS[35:-1]), (1, 0, IDS[:1]))
    decoded = ours.step((0, len(IDS) - 1, IDS[-1:]), (2, 4, OTHER_IDS[4:]))
    return max(
        np.nan_to_num(distance(got, np.concatenate(want)), nan=np.inf)
        for got, *want in [
            (prefill, first[:35]),
            (mixed, second[:4], first[35:-1], first[:1]),
            (decoded, first[-1:], second[4:]),
        ]
    )
