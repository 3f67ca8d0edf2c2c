"""A network whose equations are transformers' module. Only a load that compiles imports torch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata, util
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from fusewright import cache, progress
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.huggingface import HuggingFaceFolder
from fusewright.concurrency import Lock
from fusewright.errors import quoted
from fusewright.models.context import ForwardContext
from fusewright.models.network import Network
from fusewright.tensor.core import Tensor

if TYPE_CHECKING:
    from fusewright.exported.capture import Capture

_INSTALL = "pip install 'fusewright[transformers]'"
_REGISTER = "to give it a model file of your own, see fw.register_model"
_tracing = Lock()
"""torch traces with settings that all threads share."""
_latest: dict[object, Capture] = {}
"""The last trace, by its settings. A load needs it before the download, and again after."""


class Exported(Network):
    def __init__(self, checkpoint: HuggingFaceFolder):
        self._checkpoint, self.config, self.sharded_sizes = checkpoint, checkpoint.config, {}
        self._kind = quoted(self.config.values.get("model_type"))
        self.version = _transformers_version(self.config)
        self._key = json.dumps([self.config.values, self.version], default=str)

        def write(path: Path) -> None:
            found = self._captured()
            sizes = found.vocabulary, found.hidden_size, found.max_positions, found.short_length
            path.write_text(json.dumps(sizes))

        facts = json.loads(cache.contents("models", ("exported", self._key), ".json", write))
        self.vocabulary, self.hidden_size, self.max_positions, self.short_length = facts

    def refuse(self, feature: str) -> NoReturn:
        problem = f"is {self._kind}, which runs from transformers' code, and so without {feature}"
        raise self.config.error("model_type", problem, _REGISTER)

    def __call__(self, ctx: ForwardContext) -> Tensor:
        captured = self._captured(self.short_length if ctx.is_long else None)
        from fusewright.exported.logit_rows import for_logits
        from fusewright.exported.lowering import lower
        from fusewright.exported.stepwise import stepwise
        from fusewright.exported.weights import Weights

        weights = Weights(ctx, self._checkpoint, captured.module)
        with self._refusals():
            return for_logits(ctx, stepwise(ctx, *lower(ctx, captured, weights)))

    def _captured(self, longer_than: int | None = None) -> Capture:
        with _tracing:
            if (key := (self._key, longer_than)) not in _latest:
                _latest.clear()
                with progress.stage(f"Tracing transformers' code for {self._kind}"):
                    _latest[key] = self._capture(longer_than)
            return _latest[key]

    def _capture(self, longer_than: int | None) -> Capture:
        try:  # All the files that need torch or transformers, so that a failure is explained once.
            from fusewright.exported import capture, lowering, module  # noqa: F401
        except ImportError as error:
            problem = f"is {self._kind}, which needs a later torch or transformers: {error}"
            raise self.config.error("model_type", problem, _INSTALL) from error
        with module.plain_torch():
            built = module.build(self.config)
            with self._refusals():
                return capture.capture(built, longer_than)

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        """Says which model it is that a line of transformers stops."""
        from fusewright.exported.sequence import NotStepwise
        from fusewright.frontends.aten.table import Unsupported

        try:
            yield
        except (Unsupported, NotStepwise) as error:
            problem = f"is {self._kind}, which cannot run from transformers' code:\n{error}"
            raise self.config.error("model_type", problem, _REGISTER) from error


def _transformers_version(config: Settings) -> str:
    if missing := [x for x in ("torch", "transformers") if not util.find_spec(x)]:
        kind = quoted(config.values.get("model_type"))
        problem = f"is {kind}, for which fusewright has no file. It could run transformers' code"
        problem += f" instead, but {' and '.join(missing)} cannot be imported"
        raise config.error("model_type", problem, _INSTALL)
    return metadata.version("transformers")
