"""Folders whose matrices are bytes or nibbles with scales, against their own packages' decoders."""

import json
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.checkpoints.quantized import transposed
from fusewright.checkpoints.rank_shard import RankShard
from tests.checkpoints.test_containers import MIXTRAL, small
from tests.support import containers, quantizers
from tests.support.checkpoints import ON_GPU, check, edit, traced
from tests.support.quantizers import FLOAT8, MXFP4, NVFP4, ByName

UP, DOWN = (f"model.layers.0.mlp.{x}_proj" for x in ("up", "down"))
ROUNDED = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def fp8(block, **more):
    settings = {"quant_method": "fp8", "weight_block_size": block, **more}
    return partial(quantizers.fp8, block=block, **more), settings


def compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": ROUNDED}
    settings = {"quant_method": "compressed-tensors", "format": layout, "kv_cache_scheme": FLOAT8}
    quantize = partial(quantizers.compressed, layout=layout, **weights)
    return quantize, settings | {"config_groups": {"group_0": group}}


def mixed(**groups):
    def group(part, settings):
        own = {"targets": [f"re:.*{part}"], "format": settings["format"]}
        return settings["config_groups"]["group_0"] | own

    each = {part: group(part, settings) for part, (_, settings) in groups.items()}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    return ByName({x: y[0] for x, y in groups.items()}), settings | {"config_groups": each}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


METHODS = {
    "fp8 by block": fp8([16, 8]),
    "fp8 by blocks that are cut short": fp8([40, 56]),
    "fp8 with exponents": fp8([16, 16], scale_fmt="ue8m0"),
    "fp8 by tensor": fp8(None),
    "AutoFP8": (
        quantizers.by_tensor,
        {"quant_method": "fp8", "activation_scheme": "static", "fmt": "float8_e4m3fn"},
    ),
    "fbgemm": (quantizers.by_channel, {"quant_method": "fbgemm_fp8"}),
    "modelopt fp8": (quantizers.by_tensor, modelopt("FP8")),
    "modelopt nvfp4": (quantizers.modelopt_nvfp4, modelopt("NVFP4")),
    "float8 by channel": compressed("float-quantized", strategy="channel", **FLOAT8),
    "float8 by block": compressed(
        "float-quantized", strategy="block", block_structure=[40, 56], **FLOAT8
    ),
    "mxfp8": compressed("mxfp8-quantized", group_size=32, scale_dtype="torch.uint8", **FLOAT8),
    "int8 by channel": compressed("int-quantized", strategy="channel", num_bits=8),
    "int8 with zeros": compressed("naive-quantized", group_size=16, num_bits=8, symmetric=False),
    "nvfp4": compressed("nvfp4-pack-quantized", **NVFP4),
    "mxfp4": compressed("mxfp4-pack-quantized", **MXFP4),
    "mixed": mixed(
        self_attn=compressed("float-quantized", strategy="tensor", **FLOAT8),
        down_proj=compressed("pack-quantized", group_size=32, num_bits=4),
        mlp=compressed("nvfp4-pack-quantized", **NVFP4),
    ),
    "nf4": (partial(quantizers.bitsandbytes, quant_type="nf4"), BNB),
    "nf4, twice": (
        partial(quantizers.bitsandbytes, quant_type="nf4", compress_statistics=True),
        BNB,
    ),
    "fp4, kept as floats": (partial(quantizers.bitsandbytes, quant_storage=torch.bfloat16), BNB),
    "LLM.int8": (quantizers.llm_int8, {"load_in_8bit": True}),
}
STACKS = {
    "gpt-oss": (quantizers.gpt_oss, {"quant_method": "mxfp4"}),
    **{name: METHODS[name] for name in ("fp8 by block", "fp8 by tensor")},
}


def matrix_of(weight):
    arrays = [*map(np.asarray, weight.parts.values())]
    program = fw.trace(lambda *x: weight.decode(dict(zip(weight.parts, x, strict=True))), *arrays)
    return fw.evaluate(program, *arrays)


def check_matrix(path, name, want):
    """Whole, and as the second of two ranks' shards wherever the cut is allowed."""
    weight, cuts = find(path).weight(name, tuple(want.shape)), 0
    np.testing.assert_allclose(matrix_of(weight), want, 1e-6, 1e-9)
    for axis in -2, -1:
        try:
            shard = RankShard(1, 2, of_inputs=axis == -1).of(weight)
        except fw.Error as error:
            assert "cannot be split over 2 ranks" in str(error)
        else:
            np.testing.assert_allclose(matrix_of(shard), want.chunk(2, axis)[1], 1e-6, 1e-9)
            cuts += 1
    return cuts


@pytest.mark.parametrize("name", METHODS)
def test_matrices_and_their_shards(name, tmp_path):
    quantizers.folder(tmp_path, model := small(), *METHODS[name])
    cuts = [
        check_matrix(tmp_path, f"{x}.weight", model.get_submodule(x).weight) for x in (UP, DOWN)
    ]
    if "cut short" in name or name == "float8 by block":
        assert cuts == [0, 0]
    else:  # Half of 96 inputs is no whole number of groups of 32.
        assert cuts in ([2, 2], [2, 1], [1, 1]) and (cuts == [2, 2] or "fp8 " not in name)


@pytest.mark.parametrize("name", STACKS)
def test_stacks_and_their_shards(name, tmp_path):
    quantizers.folder(tmp_path, model := small(**MIXTRAL), *STACKS[name], stacks=True)
    stack = "model.layers.0.mlp.experts.gate_up_proj"
    want = model.get_parameter(stack)
    assert check_matrix(tmp_path, stack, want) == 2
    if turned := transposed(find(tmp_path).weight(stack, tuple(want.shape))):
        shard = RankShard(1, 2, of_inputs=True).of(turned)
        np.testing.assert_allclose(matrix_of(shard), want.mT.chunk(2, -1)[1], 1e-6)
    assert bool(turned) == ("fp8" in name)


@pytest.mark.parametrize(
    ("name", "target"),
    [("AutoFP8", "interpreted"), ("modelopt nvfp4", "interpreted"), ("nf4, twice", "interpreted")]
    + [pytest.param(name, "cuda", marks=ON_GPU.marks) for name in METHODS if name != "mixed"],
)
def test_a_model_with_experts(name, target, tmp_path):
    check(quantizers.folder(tmp_path, model := small(**MIXTRAL), *METHODS[name]), model, target)


def test_a_model_in_mixed_precision(tmp_path):
    check(quantizers.folder(tmp_path, model := small(), *METHODS["mixed"]), model, "interpreted")


def changed(folder, tensors):
    state = load_file(folder / "model.safetensors") | tensors
    save_file({name: x for name, x in state.items() if x is not None}, folder / "model.safetensors")


def test_modelopts_own_file_and_its_scales_for_activations(tmp_path):
    quantizers.folder(tmp_path, model := small(), quantizers.modelopt_nvfp4, None)
    settings = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    names = f"{UP}.input_scale", "model.layers.0.self_attn.k_proj.k_scale"
    changed(tmp_path, {name: torch.tensor(0.1) for name in names})
    with warnings.catch_warnings():
        warnings.simplefilter("error", fw.SourceWarning)
        check(tmp_path, model, "interpreted")


def test_gpt_oss(tmp_path):
    model = small(**MIXTRAL | {"kind": "gpt_oss", "head_dim": 16})
    model.save_pretrained(tmp_path)
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            made, stack.mT[...] = quantizers.gpt_oss(stack.mT)
            changed(tmp_path, {name: None} | {name + x: part for x, part in made.items()})
    edit(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    check(tmp_path, model, "interpreted")


def test_the_scales_beside_a_gguf_files_matrices(tmp_path):
    model, gains = small(**MIXTRAL), np.float32([0.5, 2, 0.25, 1.5])

    def with_scales(writer, tensors):
        for name in "attn_q", "attn_k":
            tensors[f"blk.0.{name}.scale"] = gains[:1], None
        tensors["blk.0.attn_q.input_scale"] = gains[1:2], None
        tensors["blk.0.ffn_down_exps.scale"] = gains, None

    path = containers.gguf_file(tmp_path / "m.gguf", model, ["Q8_0", "F16"], with_scales)
    layer = model.model.layers[0]
    layer.self_attn.q_proj.weight *= 0.5
    layer.self_attn.k_proj.weight *= 0.5
    layer.mlp.experts.down_proj *= torch.from_numpy(gains)[:, None, None]
    check(path, model, "interpreted")


TABLE = f"{UP}.weight.quant_map"
FAULTS = [
    ("modelopt fp8", {f"{UP}.pre_quant_scale": torch.ones(64)}, {}, "changes the matrix's inputs"),
    ("modelopt fp8", {}, {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
    (
        "modelopt fp8",
        {},
        modelopt("MIXED_PRECISION", quantized_layers={UP: {"quant_algo": "W4A8_AWQ"}}),
        r"up_proj\.quant_algo is 'W4A8_AWQ'",
    ),
    ("modelopt nvfp4", {f"{UP}.weight_scale_2": None}, {}, r"lacks the tensor .*weight_scale_2"),
    ("fp8 by block", {f"{UP}.weight_scale_inv": None}, {}, r"up_proj\.weight is F8_E4M3"),
    ("fp8 by block", {f"{UP}.weight_scale_inv": torch.ones(5, 4)}, {}, "in blocks of 16 x 8"),
    ("fp8 by block", {f"{UP}.weight": torch.ones(96, 64)}, {}, "must be float8"),
    ("fp8 by block", {}, {"weight_block_size": [0, 16]}, "two positive integers"),
    ("nvfp4", {}, {"transform_config": {"config_groups": {}}}, "transform_config is not supported"),
    ("nvfp4", {f"{UP}.weight_scale": torch.ones(96, 2)}, {}, "at 4 bits, in groups of 16"),
    ("int8 with zeros", {f"{UP}.weight_zero_point": None}, {}, "lacks the tensor"),
    ("nf4", {TABLE: torch.linspace(-1, 1, 16)}, {}, "does not hold the levels of nf4"),
    ("nf4", {f"{UP}.weight.absmax": torch.ones(7)}, {}, r"absmax is F32 \[7\]"),
]


@pytest.mark.parametrize(("name", "tensors", "settings", "message"), FAULTS, ids=range(len(FAULTS)))
def test_what_would_give_wrong_results_is_refused(name, tensors, settings, message, tmp_path):
    changed(quantizers.folder(tmp_path, small(), *METHODS[name]), tensors)
    edit(tmp_path / "config.json", quantization_config=METHODS[name][1] | settings)
    with pytest.raises(fw.Error, match=message):
        traced(tmp_path)
