"""Runs the quantizer on the tiny families, in the reference interpreter or on a target."""

from unittest import mock

import numpy as np

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.feedback.device import Device
from fusewright.models import architecture
from fusewright.quantizer import quantize
from fusewright.quantizer.stages import Stages, Stream
from fusewright.quantizer.traced import TracedModel
from fusewright.quantizer.weights import Weights
from tests.support import writing
from tests.support.families import IDS
from tests.support.one_step import distance

TEXT = "the quick brown fox jumps over the lazy dog and then THE DOG WAKES UP\n" * 4


class Interpreter(Device):
    """It spares a test the C compiler's seconds."""

    def compile(self, program, donate=()):
        def call(*args, out=None):
            results = fw.evaluate(program, *args)
            for given, result in zip(*(_listed(x) for x in (out, results)), strict=False):
                given[...] = result
            return results

        return call

    def empty(self, shape, dtype=np.float32):
        """What has not been written must not count."""
        return np.full(shape, 99, dtype)


def _listed(x):
    return [] if x is None else x if isinstance(x, list | tuple) else [x]


def device_for(target):
    return Interpreter("cpu") if target == "interpreted" else Device(target)


def staged_logits(folder, windows, target):
    """Cut before every matrix, and run a stage at a time."""
    checkpoint, device = find(folder), device_for(target)
    model = TracedModel(checkpoint, architecture(checkpoint.config))
    names = [x for x, y in model.arrays.items() if len(y.shape) > 1 and x not in model.exact]
    stages, stream = Stages(device, model, model.sites(names)), Stream(np.int32(windows), {})
    for number in range(len(stages.each)):
        stream = stages.run(number, stream, Weights(device, model.arrays).floats)
    return np.asarray(stream.values[stages.logits]), stages


def rescaled(folder, output, target):
    """Writes the model with random scales moved between its weights, and with none quantized."""
    rng, moved = np.random.default_rng(0), []

    def scales_for(device, weights, move, stream):
        moved.append(move)
        *experts, _, inputs = weights.arrays[move.site.names[0]].shape
        rows = inputs if move.source.rows is None else move.source.rows.max() + 1
        return 2 ** rng.integers(-2, 3, (*experts * move.is_by_expert, rows)).astype("float32")

    def without_formats(job, path):
        job._formats = {}
        with mock.patch.object(quantize, "_mean_bits", lambda *_: 16):
            return write(job, path)

    write = quantize._Job.write
    with (
        mock.patch("fusewright.quantizer.calibration.scales_for", scales_for),
        mock.patch.object(quantize.Calibration, "quantized", lambda *_: {}),
        mock.patch.object(quantize._Job, "write", without_formats),
        mock.patch.object(quantize, "Device", lambda *_: device_for(target)),
    ):
        kind = "Q4_0" if output.suffix else "W4A16"
        fw.quantize_model(folder, output, type=kind, text=TEXT, tokens=32)
    return moved


def errors(name, folder, target):
    """How far from transformers a family is in stages, and after scales have moved."""
    network = writing.network(name)
    length = 16 if name == "phi-4-mini" else 36  # Past that, LongRoPE has other frequencies.
    source, windows = writing.save(folder / "model", network), [IDS[:length], IDS[-length:]]
    want = np.concatenate([writing.logits(network, x) for x in windows])
    found = {"stages": distance(staged_logits(source, windows, target)[0], want)}
    if name in writing.WRITTEN:
        moved = rescaled(source, folder / "rescaled.gguf", target)
        logits, _ = staged_logits(folder / "rescaled.gguf", [IDS[:12]], target)
        found[f"{len(moved)} moves"] = distance(logits, want[:12])
    return found
