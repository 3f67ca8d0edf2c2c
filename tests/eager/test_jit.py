"""A jitted function gives what the plain function would, whatever it reads beside its arguments."""

import dataclasses
import enum
import functools
import os
import random
import sys
import threading
import types
import typing
import weakref

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.eager import jit as module

SCALE = 2.0
X = np.ones(3, "float32")


def helper(x):
    return x * SCALE


class Layer:
    gain = 2.0

    def __init__(self):
        self.weights = {"bias": [np.zeros(3, "float32")]}

    @property
    def bias(self):
        return self.weights["bias"][0]

    def __call__(self, x):
        return x * self.gain + self.bias

    def shifted(self, x):
        return self(x) + 1


@dataclasses.dataclass(slots=True)
class Settings:
    factor: float = 2.0


def a_global(patch):
    return lambda x: x * SCALE, lambda: patch.setitem(globals(), "SCALE", 5.0)


def a_helpers_global(patch):
    return lambda x: sum(helper(x) for _ in "12"), lambda: patch.setitem(globals(), "SCALE", 5.0)


def another_helper(patch):
    return lambda x: helper(x), lambda: patch.setitem(globals(), "helper", lambda x: -x)


def a_shadowed_builtin(patch):
    return lambda x: abs(x), lambda: patch.setitem(globals(), "abs", lambda x: -x)


def a_cell(patch):
    factor = 2

    def change():
        nonlocal factor
        factor = 3

    return lambda x: x * factor, change


def an_array_in_place(patch):
    table = np.arange(6, dtype="float32")
    return lambda x: x * table[::2], lambda: table.sort() or table.__setitem__(2, 7)


def the_base_of_a_read_only_view(patch):
    view = np.broadcast_to(base := np.ones(1, "float32"), 3)
    return lambda x: x * view, lambda: base.fill(4)


def a_torch_parameter(patch):
    norm = torch.nn.LayerNorm(3)
    return lambda x: x * norm.weight.detach().numpy(), lambda: norm.weight.data.mul_(3)


def a_default(patch):
    options = {"by": 2}
    return lambda x, options=options: x * options["by"], lambda: options.update(by=4)


def a_partial(patch):
    factors = [2.0]
    return functools.partial(lambda by, x: x * sum(by), factors), lambda: factors.append(1.0)


def a_slot(patch):
    settings = Settings()
    return lambda x: x * settings.factor, lambda: setattr(settings, "factor", 3.0)


def a_class_attribute(patch):
    return Layer(), lambda: patch.setattr(Layer, "gain", 3.0)


def a_methods_object(patch):
    layer = Layer()
    return layer.shifted, lambda: layer.bias.fill(2)


def a_proxy_of_a_method(patch):
    layer = Layer()
    layer.method = layer.shifted
    proxy = weakref.proxy(layer.method)
    return lambda x: proxy(x), lambda: layer.bias.fill(2)


def a_view_of_a_dict(patch):
    values = (terms := {"first": 2}).values()
    return lambda x: x * sum(values), lambda: terms.update(second=1)


def a_new_attribute(patch):
    layer = Layer()
    return layer, lambda: setattr(layer, "gain", 3.0)


def a_module(patch):
    patch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    settings.factor = 2.0

    def scaled(x):
        from settings import factor

        return x * factor

    return scaled, lambda: setattr(settings, "factor", 3.0)


def the_environment(patch):
    return lambda x: x * int(os.environ.get("GAIN", 2)), lambda: patch.setenv("GAIN", "3")


def another_jitted_function(patch):
    inner = fw.jit(helper, target="cpu")
    return lambda x: inner(x) + 1, lambda: patch.setitem(globals(), "SCALE", 5.0)


def getenv(patch):
    return lambda x: x * int(os.getenv("GAIN", 2)), lambda: patch.setenv("GAIN", "3")


def a_relative_import(patch):
    patch.setitem(sys.modules, "package", package := types.ModuleType("package"))
    patch.setitem(sys.modules, "package.config", config := types.ModuleType("package.config"))
    package.__path__, config.factor, scope = [], 2, {"__package__": "package"}
    exec("def scaled(x):\n    from .config import factor\n    return x * factor", scope)
    return scope["scaled"], lambda: setattr(config, "factor", 3)


def a_computed_name(patch):
    layer = Layer()
    layer.w0 = np.ones(3, "float32")
    return lambda x: sum(x * getattr(layer, f"w{i}") for i in [0]), lambda: layer.w0.fill(2)


def a_quantized_matrix(patch):
    weight = fw.Quantized(fw.quantize(np.ones((32, 3), "float32"), "q4f32_1"), "q4f32_1")
    scales = weight.parts["scales"]
    return lambda x: x * fw.dequantize(weight.parts, weight.format)[0], lambda: scales.fill(2)


def a_formats_table(patch):
    levels = np.float32([1, 2, 3])

    @fw.weight_format(name="levelled")
    class Levelled:
        codes = fw.u8["K", "N"]

        def decode(self):
            return fw.take(levels, self.codes)

    codes = np.uint8([[0, 1, 2]])
    return lambda x: x * fw.dequantize([codes], "levelled")[0], lambda: levels.fill(5)


def an_array_that_was_read_only(patch):
    (table := np.ones(3, "float32")).setflags(write=False)
    return lambda x: x * table, lambda: table.setflags(write=True) or table.fill(2)


def a_record(patch):
    record = (records := np.ones(2, [("gain", "float32")]))[1]
    return lambda x: x * float(record["gain"]), lambda: records.fill(2)


def an_enums_method(patch):
    class Mode(enum.IntEnum):
        FAST = 1

        def gain(self):
            return SCALE

    mode = Mode.FAST
    return lambda x: x * mode.gain(), lambda: patch.setitem(globals(), "SCALE", 5.0)


def a_constructor(patch):
    class Gain:
        def __init__(self):
            self.factor = SCALE

    return lambda x: x * Gain().factor, lambda: patch.setitem(globals(), "SCALE", 5.0)


CHANGES = [a_global, a_helpers_global, another_helper, a_shadowed_builtin, a_cell, a_default]
CHANGES += [an_array_in_place, the_base_of_a_read_only_view, a_torch_parameter, a_partial, a_slot]
CHANGES += [a_class_attribute, a_methods_object, a_new_attribute, a_module, the_environment]
CHANGES += [getenv, a_relative_import, a_computed_name, a_quantized_matrix, a_formats_table]
CHANGES += [an_array_that_was_read_only, a_record, an_enums_method, a_constructor]
CHANGES += [a_proxy_of_a_method, a_view_of_a_dict]


@pytest.fixture
def counts(monkeypatch):
    counts = {"trace": 0, "compile": 0}

    def counted(name, function, *args, **options):
        counts[name] += 1
        return function(*args, **options)

    for name in counts:
        monkeypatch.setattr(module, name, functools.partial(counted, name, getattr(module, name)))
    return counts


@pytest.mark.parametrize("case", [*CHANGES, another_jitted_function])
def test_a_change_is_followed_and_nothing_else_is_traced(case, monkeypatch, counts):
    fn, change = case(monkeypatch)
    fast = fw.jit(fn, target="cpu")
    before = [fast(X), fast(X)]
    change()
    after = [fast(X), fast(X)]
    assert counts == {"trace": 2, "compile": 2}
    np.testing.assert_array_equal(after, [fw.evaluate(fw.trace(fn, X), X)] * 2)
    assert not np.array_equal(before[1], after[0])


def test_a_function_that_changes_its_own_state():
    state, rng, twin = {"step": 0}, np.random.default_rng(0), np.random.default_rng(0)

    def stepped(x):
        state["step"] += 1
        return x * state["step"]

    fast = fw.jit(stepped, target="cpu")
    assert [fast(X)[0] for _ in range(3)] == [1, 2, 3]
    fast = fw.jit(lambda x: x * rng.random(3, "float32"), target="cpu")
    np.testing.assert_array_equal([fast(X), fast(X)], twin.random((2, 3), "float32"))


def test_a_list_that_is_read_back_and_pythons_generator():
    history, generator, twin = [], random.Random(0), random.Random(0)
    fast = fw.jit(lambda x: history.append(1) or x * len(history), target="cpu")
    assert [fast(X)[0] for _ in range(3)] == [1, 2, 3]
    fast = fw.jit(lambda x: x * generator.randrange(99), target="cpu")
    assert [fast(X)[0] for _ in range(3)] == [twin.randrange(99) for _ in range(3)]


def test_what_a_method_does_not_name_is_not_watched(counts):
    class Config(typing.NamedTuple):
        gain: float = 2.0

    class Net:
        def __init__(self):
            self.rng, self.lock, self.config = np.random.default_rng(0), threading.Lock(), Config()
            self.weight, self.steps, self.data = np.random.randn(3), 0, np.ones(9)

        def forward(self, x):
            return x * self.weight * self.config.gain

    fast = fw.jit((net := Net()).forward, target="cpu")
    for net.steps in range(3):
        net.data += 1
        np.testing.assert_array_equal(fast(X), net.forward(X))
    assert counts["trace"] == 1


def test_the_same_program_is_compiled_once(counts):
    flags = {"halve": True, "calls": 0}
    fast = fw.jit(lambda x: x.at[:1].set(np.float32([4])) / (2 if flags["halve"] else 1))
    for i in range(6):
        flags.update(halve=i % 2, calls=i)
        assert fast(X)[0] == (2 if i % 2 else 4)
    assert counts == {"trace": 6, "compile": 2}


def test_libraries_are_not_watched(counts):
    def formula(x):
        import math

        steps = np.linspace(0, np.pi, 3, dtype=np.float32) * math.sqrt(2)
        noise = np.linalg.norm(np.eye(3), axis=0)
        return fw.softmax(x * np.concatenate([steps]) + noise).astype(torch.float16)

    fast = fw.jit(formula, target="cpu")
    np.testing.assert_array_equal(fast(X), fast(X))
    assert counts["trace"] == 1


def test_a_masked_array_is_refused():
    masked, double = np.ma.array(X, mask=[0, 1, 0]), fw.trace(lambda x: x * 2, X)
    for call in (
        lambda: fw.jit(lambda x: x.sum())(masked),
        lambda: fw.jit(lambda x: x + masked)(X),
        lambda: fw.evaluate(double, masked),
        lambda: fw.compile(double, bind={0: masked}),
        lambda: fw.compile(double)(X, out=masked),
        lambda: fw.gemm(masked[None], X[:, None]),
        lambda: fw.quantize(np.ma.masked_less(np.eye(32, dtype="float32"), 1), "Q4_0"),
        lambda: fw.quantize(np.eye(3, dtype="float32"), "Q4_0", inputs=masked),
    ):
        with pytest.raises(fw.Error, match="masked array"):
            call()
    assert fw.compile(double)(np.ma.array(X)).tolist() == [2, 2, 2]
