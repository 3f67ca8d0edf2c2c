"""One step of a model with any options, by the reference interpreter, whole or split over ranks."""

import numpy as np

import fusewright as fw
from fusewright.engine.options import LoadOptions
from fusewright.engine.parallel.tracing import RankStage, RankTracer
from fusewright.engine.source import ModelSource
from fusewright.engine.tracing import ModelTracer
from fusewright.ir.graph import Input, Update
from fusewright.models.state import PAGE


def source(path, **options):
    return ModelSource.of(path, LoadOptions.checked(**options))


def stages(path, ranks=1, prefers_fp16=False, **options):
    """Each rank's stages. A whole model is one stage."""
    found = source(path, **options)
    base, extras = (found.checkpoint, found.format), (found.loras, found.options.kv_cache)
    if ranks > 1:
        tracers = (RankTracer(*base, rank, ranks, *extras) for rank in range(ranks))
        return [x.stages(found.network, prefers_fp16) for x in tracers]
    tracer = ModelTracer(*base, *extras)
    program = tracer.trace(found.network, prefers_fp16)
    return [[RankStage(program, tracer.bind, tracer.states, ["logits"])]]


def state_types(every):
    return [x.program.parameters[i].dtype for x in every[0] for i in x.states]


def logits(every, ids, adapters=(0,), earlier=0):
    """[adapters, ids, vocabulary], from a step with a sequence of `ids` for each adapter.

    With `earlier`, so many of the tokens get a step of their own first.
    """
    assert len(ids) <= PAGE
    kept = [{} for _ in every]
    spans = [x for x in (range(earlier), range(earlier, len(ids))) if x]
    return np.concatenate([_step(every, kept, ids, adapters, x) for x in spans], axis=1)


def _step(every, kept, ids, adapters, span):
    """`kept` has each rank's states, and what its stages pass on."""
    rows, places = np.indices((len(adapters), len(span))).reshape(2, -1)
    places += span.start
    given = {"tokens": np.array(ids)[places], "positions": places, "sampled": [0]}
    given |= {"wanted": range(len(rows)), "sequences": rows, "pages": rows, "adapters": adapters}
    given["table"] = np.arange(len(adapters))[:, None]
    given |= {"offsets": range(0, len(rows) + 1, len(span)), "slots": range(len(adapters))}
    values = {name: np.array(x, np.int32) for name, x in given.items()}

    def argument(own, stage, i, parameter):
        if i in stage.states:
            shape = len(adapters), *(x.offset for x in parameter.shape[1:])
            return own.get(parameter.name, np.full(shape, 255, np.uint8).astype(parameter.dtype))
        name = parameter.name.split(".")[-1]
        return np.asarray(stage.bind[i]) if i in stage.bind else (own | values)[name]

    for each in zip(*every, strict=True):
        results = [
            fw.evaluate(x.program, *(argument(own, x, *y) for y in enumerate(x.program.parameters)))
            for own, x in zip(kept, each, strict=True)
        ]
        for own, (program, *_, outputs), found in zip(kept, each, results, strict=True):
            own |= zip(outputs, found, strict=False)
            for node, array in zip(program.results, found, strict=True):
                if isinstance(node, Update) and isinstance(node.base, Input):
                    own[program.parameters[node.base.position].name] = array
        values[each[0].outputs[0]] = sum(x[0] for x in results)
    return kept[0]["logits"].reshape(len(adapters), len(span), -1)


def distance(got, want):
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
