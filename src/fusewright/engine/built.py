"""Built models: what a folder's manifest says of a model, and how it opens as a `Model`."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from fusewright.backends.compiled_plan import CompiledPlan
from fusewright.backends.interface import Compiler, Json
from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.find import require_no_revision
from fusewright.checkpoints.generation import generation_settings
from fusewright.checkpoints.text import ChatTemplate, read_tokenizer
from fusewright.concurrency import cached_property
from fusewright.driver.executable import runner_of
from fusewright.driver.load import executable_in
from fusewright.engine.assemble import assembled
from fusewright.engine.format1 import RowForward
from fusewright.engine.forward import Forward
from fusewright.engine.model import About, Model
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.engine.text import serialized
from fusewright.engine.title import title
from fusewright.errors import Error, SourceWarning, quoted, warn
from fusewright.ir.index import LARGEST_SIZE
from fusewright.ir.signature import Parameter
from fusewright.models.state import PAGE
from fusewright.paths import as_path, protect
from fusewright.saved import folder
from fusewright.saved.container import Damaged
from fusewright.saved.forms import require_form

PAGED_VERSION = 2
"""From this format version on, a model's program takes paged states."""
_COUNT = range(1, LARGEST_SIZE + 1)
_FORM: Json = {"vocabulary": _COUNT, "max_seq_len": _COUNT, "end_tokens": [int], "formats": [str]}
_FORM |= {"activations": str, "chat": (None, [str, dict, [str]])}
_PAGED_FORM: Json = {"page_size": _COUNT, "states": [dict], "adapters": [str]}
_PAGED_FORM |= {"kv_cache": (None, str)}


def is_built(model: object) -> bool:
    named = isinstance(model, str | os.PathLike) and str(model).strip()
    return bool(named) and folder.is_built(Path(os.path.expanduser(str(model))))


def describe(place: Path, source: ModelSource, compiler: Compiler) -> Json:
    """Writes tokenizer.json into `place`, and gives the manifest's entry for the model."""
    checkpoint, template, ends = source.checkpoint, None, frozenset[int]()
    splits_special = False  # tokenizer.json has no place for it.
    generation: Json = {}
    try:
        ends, generation = checkpoint.end_tokens, checkpoint.generation
        template = checkpoint.template
        (place / "tokenizer.json").write_text(serialized(checkpoint.tokenizer), "utf-8")
        splits_special = checkpoint.tokenizer.encode_special_tokens
    except Error as error:
        problem = f"the folder will take only token ids, because {error.problem}"
        warn(SourceWarning(problem))
    activations = source.activations(compiler)
    has_kernels = {"int8": compiler.has_int8, "fp8": compiler.preferences.fp8_layout}
    return {
        "title": source.title,
        "vocabulary": source.network.vocabulary,
        "active_vocabulary": checkpoint.active_vocabulary,
        "max_seq_len": source.max_seq_len,
        "end_tokens": sorted(ends),
        "formats": [source.format.name] if source.format else sorted(checkpoint.formats),
        "activations": activations if has_kernels.get(activations) else "float",
        "invariant": source.is_invariant(compiler),
        "chat": template and [template.source, template.variables, template.stops],
        "tool_use": template and template.tool_use and template.tool_use.source,
        "split_special_tokens": splits_special,
        "generation": generation,
        "kv_cache": source.options.kv_cache,
        "adapters": source.adapter_names,
    }


def describe_states(compiled: CompiledPlan) -> Json:
    """The rest of that entry. A state's `shape` is that of one of its pages."""

    def described(state: Parameter) -> Json:
        kind, shape = state.name.partition(".")[0], [x.offset for x in state.shape[1:]]
        return {"name": state.name, "kind": kind, "shape": shape, "dtype": state.dtype.name}

    parameters = compiled.plan.signature.parameters
    states = [described(parameters[i]) for i in sorted(compiled.donated)]
    return {"page_size": PAGE, "states": states}


class _BuiltCheckpoint(Checkpoint):
    """The tokenizer, end tokens and chat template of a built folder. It has no weights."""

    def __init__(self, path: Path, about: Json):
        self.path, self.end_tokens, self.template = path, frozenset(about["end_tokens"]), None
        self._splits_special = about.get("split_special_tokens") is True
        if type(active := about.get("active_vocabulary")) is int and active > 0:
            self.active_vocabulary = active
        stated = Settings(about, path / folder.MANIFEST, "model.").section("generation")
        self.generation = generation_settings(stated)
        if about["chat"]:
            jinja, variables, stops = about["chat"]
            self.template = ChatTemplate(jinja, variables, path / folder.MANIFEST, stops)
            if isinstance(second := about.get("tool_use"), str):
                tool_use = self.template._replace(source=second)
                self.template = self.template._replace(tool_use=tool_use)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = read_tokenizer(self.path)
        tokenizer.encode_special_tokens = self._splits_special
        return tokenizer


def open_model(model: object, options: LoadOptions, target: str, threads: int | None) -> Model:
    require_no_revision(model, options.revision)
    manifest, contents = folder.read(path := as_path(model).absolute())
    protect(*folder.files(path))
    if not (about := manifest.get("model")):
        raise Error(f"{path} was built from a program, not a model", hint="open it with fw.load")
    is_paged = manifest["version"] >= PAGED_VERSION
    require_form(path / folder.MANIFEST, about, _FORM | (_PAGED_FORM if is_paged else {}), "model")
    if setting := _conflict(about, options):
        hint = "leave that option out, or build it again"
        raise Error(f"{path} was built with {setting}", hint=hint)
    executable, checkpoint = executable_in(contents, target, threads), _BuiltCheckpoint(path, about)
    name = str(about.get("title") or title(path, about["formats"]))
    sizes = about["vocabulary"], options.max_seq_len or about["max_seq_len"]
    described = About(checkpoint, name, *sizes, about.get("invariant") is True)
    if not _describes(about, is_paged, runner_of(executable).compiled):
        raise Damaged(path / folder.MANIFEST, f"its model is not the one in {folder.WEIGHTS}")
    if not is_paged:
        return assembled(partial(RowForward, executable, sizes[1]), described, options)
    described = described._replace(adapters=about["adapters"])
    return assembled(partial(Forward, executable), described, options)


def _describes(about: Json, is_paged: bool, compiled: CompiledPlan) -> bool:
    names = [x.name for x in compiled.plan.signature.parameters]
    if ("lanes" in names) == is_paged:  # Only a model of format 1 takes that.
        return False
    return not is_paged or all(about[key] == x for key, x in describe_states(compiled).items())


def _conflict(about: Json, options: LoadOptions) -> str | None:
    """The setting of the build that `options` contradict, if there is one."""
    if options.format and options.format.name not in about["formats"]:
        return f"weights in {', '.join(about['formats']) or 'floats'}"
    if options.max_seq_len and options.max_seq_len > about["max_seq_len"]:
        return f"max_seq_len {about['max_seq_len']}"
    if options.activations not in (None, about["activations"]):
        return f"{about['activations']} activations"
    if options.invariant and about.get("invariant") is not True:
        return "kernels that are not invariant"
    if options.kv_cache not in (None, kv_cache := about.get("kv_cache")):
        return f"a KV cache in {kv_cache or 'floats'}"
    if options.adapters:  # Its own are among its weights, and cannot be compared with a folder.
        names = about.get("adapters")
        return f"its own adapters, {quoted(names)}" if names else "no adapters"
    return None
