"""transformers' module for a config.json, with parameters that hold no values.

Only code that transformers ships is run. A config.json can name other code, in the checkpoint or on
the hub, so the settings that do are dropped before transformers sees them.
"""

from __future__ import annotations

import copy
import inspect
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto import modeling_auto

from fusewright.checkpoints.config import MAX_LAYERS, Settings
from fusewright.errors import Error, quoted
from fusewright.exported.sorted_experts import gather_experts

_NAMES_CODE = re.compile(
    r"auto_map|_auto_class|custom_pipelines|backbone|_?name_or_path|.*kernel_config"
    r"|_?(attn|experts)_implementation.*"
)
_READ_BY_US = "quantization_config", "dtype", "torch_dtype"
_COUNTS_LAYERS = re.compile(r"(\w+_)?layers?|depth")
_NOT_NEGATIVE = re.compile(
    r"\w*norm_eps(ilon)?|(n|num|num_hidden|decoder)_layers?|num_experts_per_tok|rope_theta"
)
_FETCHES_KERNELS = re.compile(r"\b(get|lazy_load)_kernel\(")


def build(config: Settings) -> Any:
    """The module in float32, with plain attention and with experts that are gathered by id."""
    kind = config.values.get("model_type")
    module_class = _module_class(config)
    files = (sys.modules[x.__module__] for x in (module_class, *_nested_classes(config.values)))
    if any(_FETCHES_KERNELS.search(inspect.getsource(x)) for x in files):
        problem = f"is {quoted(kind)}, whose code in transformers would run kernels from the hub"
        raise config.error("model_type", problem)
    values = transformers.PreTrainedConfig._decode_special_floats(_harmless(config))  # noqa: SLF001
    try:
        with quietly(), _parameters_without_values():
            settings = transformers.CONFIG_MAPPING[kind].from_dict(values)
            if module_class.config_class is settings.sub_configs.get("text_config"):
                settings = settings.get_text_config()
            module = module_class._from_config(  # noqa: SLF001
                settings, dtype=torch.float32, attn_implementation="eager"
            )
            module.set_experts_implementation("batched_mm")
    except Exception as error:
        problem = f"is {quoted(kind)}, and transformers cannot build that from these settings"
        raise config.error("model_type", f"{problem}: {summary(error)}") from error
    gather_experts(module)
    return module.eval().requires_grad_(False)


def _module_class(config: Settings) -> Any:
    """A multimodal checkpoint has the names of its wrapper, even where only its text tower runs."""
    kind = config.values.get("model_type")
    tables = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    if config.has("text_config"):
        tables.insert(0, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    name = next((table[kind] for table in tables if isinstance(kind, str) and kind in table), None)
    if name is None:
        definers = f"neither fusewright nor transformers {transformers.__version__}"
        hint = "upgrade transformers if a later release has it, or see fw.register_model"
        if config.has("auto_map"):
            hint = f"a checkpoint's own code is never run; {hint}"
        problem = f"is {quoted(kind)}, which {definers} defines as a causal language model"
        raise config.error("model_type", problem, hint)
    if config.flag("is_encoder_decoder"):
        raise config.error("is_encoder_decoder", "is not supported: only decoders run")
    try:
        with quietly():
            return getattr(transformers, name)
    except ImportError as error:
        raise Error(f"transformers cannot import {name}: {summary(error)}") from error


def _nested_classes(values: Mapping[str, Any]) -> Iterator[Any]:
    """Those of a wrapper's towers, which the settings may choose."""
    for tower in (x for x in values.values() if isinstance(x, dict)):
        name = modeling_auto.MODEL_MAPPING_NAMES.get(str(tower.get("model_type")))
        if isinstance(name, str):
            with quietly():
                found = getattr(transformers, name)
            yield found
        yield from _nested_classes(tower)


def _harmless(config: Settings) -> dict[str, Any]:
    """A copy of the settings, at every depth without those that name code."""
    kept: dict[str, Any] = {}
    for name, value in config.values.items():
        if type(value) is int and value > 0 and _COUNTS_LAYERS.fullmatch(name):
            config.count(name, limit=MAX_LAYERS)
        if type(value) in (int, float) and _NOT_NEGATIVE.fullmatch(name):
            config.number(name)
        if name == "rope_theta" and value == 0:
            raise config.error(name, "must be above 0")
        if not _NAMES_CODE.fullmatch(name) and name not in _READ_BY_US:
            kept[name] = (
                _harmless(config.section(name)) if isinstance(value, dict) else copy.deepcopy(value)
            )
    return kept


@contextmanager
def _parameters_without_values() -> Iterator[None]:
    """Puts this thread's new parameters on the meta device. Buffers, as of RoPE, keep values."""
    thread = threading.get_ident()

    def emptied(module: Any, name: str, parameter: Any) -> Any:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(emptied), torch.random.fork_rng([]):
        yield


@contextmanager
def plain_torch() -> Iterator[None]:
    """Sets aside the caller's autocast and default device, which the cache's key does not hold."""
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Holds back the advice of torch and transformers, which is for those who run the module."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(before)


def summary(error: BaseException) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300] or type(error).__name__
