"""DeepSeek V4 in its published form, which is not the one that transformers saves."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
RENAMED = {
    r"^model\.": "",
    "embed_tokens": "embed",
    r"hc_head\.hc": "hc_head",
    r"\.attn\.norm": ".attn.kv_norm",
}
IN_FP8 = r"(w[qo]_[ab]|attn\.wkv|shared_experts\.w\d)\.weight"


def republish(folder, network, has_fp8=True):
    """Rewrites a saved folder with older keys and MXFP4 experts. `network` is rounded alike."""
    for name, weight in network.named_parameters():
        if ".experts." in name:
            weight.copy_(_fp4_codes(weight)[1])
        elif re.search(r"([qo]_[ab]|attn\.kv|shared_experts\.\w+)_proj", name) and has_fp8:
            weight.copy_(weight.to(torch.float8_e4m3fn).float())
    network.save_pretrained(folder)
    tensors = {"mtp.0.enorm.weight": torch.ones(3), "layers.0.ffn.gate.bias": torch.ones(4)}
    for name, x in load_file(folder / "model.safetensors").items():
        for rule in RENAMED.items():
            name = re.sub(*rule, name)
        tensors[name], scale = x, name.removesuffix("weight") + "scale"
        if ".experts." in name:
            codes = _fp4_codes(x)[0]
            tensors[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            tensors[scale] = _e8m0((len(x), x.shape[1] // 32), 1 / 16)
        elif re.search(IN_FP8, name) and has_fp8:
            tensors[name] = (x * 4).to(torch.float8_e4m3fn)
            tensors[scale] = _e8m0([-(-n // 128) for n in x.shape], 1 / 4)
    save_file(tensors, folder / "model.safetensors")

    config = json.loads((folder / "config.json").read_text())
    yarn = config.pop("rope_parameters")["compress"]
    for name in "layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor":
        del config[name]
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "expert_dtype": "fp4"}
    config["rope_scaling"] = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
    config["rope_scaling"] |= {x: yarn[x] for x in ("factor", "original_max_position_embeddings")}
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    config["quantization_config"]["weight_block_size"] = [128, 128]
    (folder / "config.json").write_text(json.dumps(config))


def _fp4_codes(weight):
    """At a scale of 1/16, and the values that they stand for."""
    nearest = (abs(weight[..., None]) * 16 - FP4).abs().argmin(-1)
    return (nearest + 8 * (weight < 0)).to(torch.uint8), FP4[nearest] * weight.sign() / 16


def _e8m0(shape, scale):
    return torch.full(shape, scale).to(torch.float8_e8m0fnu)
