"""Reading operations and regions. Every use of a value is checked against its type here.

An operation's custom form is a function, or a pattern of words with these meanings:

| Word | Reads |
|---|---|
| `%`, `%*` | an operand, or any number |
| `T0`, `T*`, `S` | the type of operand 0, of each operand, or one for all of them |
| `R`, `R*` | the type of a result, or of several |
| `=0`, `=*`, `=index`, `=i1`, `=element`, `=part` | nothing: the result's type follows |
| `$name`, `~name`, `&name` | an attribute, a keyword, or a list of integers and operands |
| `sizes`, `region`, `signature` | any `{%a, %b}`, a region, or `(inputs) -> results` |
| `:` | any flags and attributes, and then a colon |
| `[[ word ... ]]` | the words between, if the first is there |
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from fusewright.frontends.mlir import types
from fusewright.frontends.mlir.attributes import ALIAS, AttributeReader
from fusewright.frontends.mlir.operations import DYNAMIC, Operation, Region, Unsupported, Value
from fusewright.frontends.mlir.scanner import STRING, WORD
from fusewright.frontends.mlir.types import Handle, Type

NAME = re.compile(r"%[\w$.-]+", re.ASCII)
DICTIONARY = re.compile(rf"\{{\s*(?:\}}|(?:[\w$.]+|{STRING.pattern})\s*[=,}}])")
_USE = re.compile(r"%[\w$.-]+(?:#\d{1,6})?", re.ASCII)
_BLOCK = re.compile(r"\^[\w$.-]+", re.ASCII)
_FLAG = re.compile(r"(?:overflow|fastmath)\s*<[\w,\s]*>|(?:exact|nneg|to_nearest_even)\b")
_SIZES = re.compile(r"\{\s*%[\w$.#-]+\s*(?:,\s*%[\w$.#-]+\s*)*\}")
_SHORT_NAMES = {"module": "builtin.module", "func": "func.func"}
_SHORT_NAMES |= {"return": "func.return", "call": "func.call"}

Form: TypeAlias = "str | Callable[[Parser, Operation], None]"


class Parser(AttributeReader):
    def __init__(self, text: str, file: str, forms: Mapping[str, Form]):
        super().__init__(text, file)
        self._forms = forms
        self._scopes: list[dict[str, list[Value]]] = [{}]

    def top_level(self) -> list[Operation]:
        operations = []
        while not self.at_end:
            if self.peek(ALIAS):
                self.define_alias()
            elif self.sees("{-#"):
                self.skip_group()
            else:
                operations.append(self._operation())
        return operations

    def operand(self) -> Value:
        start, use = self.position, self.take(_USE, "a value such as %x")
        name, _, number = use.partition("#")
        values = next((scope[name] for scope in reversed(self._scopes) if name in scope), [])
        if int(number or 0) >= len(values):
            raise self.error(f"{use} is not defined", start)
        return values[int(number or 0)]

    def operands(self) -> list[Value]:
        return self.separated(self.operand) if self.sees("%") else []

    def check_types(self, values: Sequence[Value], given: Sequence[Type], start: int) -> None:
        if len(values) != len(given):
            raise self.error(f"there are {len(values)} values, but {len(given)} types", start)
        for value, type in zip(values, given, strict=True):
            if value.type != type:
                raise self.error(f"{value.name} is {value.type}, but is used as {type}", start)

    def types_of(self, values: Sequence[Value]) -> None:
        start = self.position
        self.check_types(values, self.separated(self.type), start)

    def typed_operands(self) -> list[Value]:
        """`%a, %b : A, B`, or nothing."""
        if values := self.operands():
            self.expect(":")
            self.types_of(values)
        return values

    def sizes(self) -> list[Value]:
        return self.enclosed("{", self.operand) if self.peek(_SIZES) else []

    def argument(self) -> Value:
        name = self.take(NAME, "an argument such as %x")
        self.expect(":")
        value = Value(name, self.type())
        if self.sees("{"):
            self.dictionary()
        self.skip_location()
        return value

    def any_attributes(self, operation: Operation) -> None:
        if self.accept("attributes") or self.peek(DICTIONARY):
            operation.attributes |= self.dictionary()

    def region(self, arguments: Sequence[Value] = (), isolated: bool = False) -> Region:
        outer = self._scopes
        self._scopes = [{}] if isolated else [*outer, {}]
        try:
            self.expect("{")
            if self.match(_BLOCK):
                arguments = self.enclosed("(", self.argument) if self.sees("(") else arguments
                self.expect(":")
            for argument in arguments:
                self._define(argument.name, [argument], self.position)
            region = Region(list(arguments), [])
            with self.nested():
                while not self.accept("}"):
                    if self.peek(_BLOCK):
                        hint = "use scf.if and scf.for"
                        raise Unsupported("a second block", self.location(), hint)
                    region.operations.append(self._operation())
            return region
        finally:
            self._scopes = outer

    def _define(self, name: str, values: list[Value], start: int) -> None:
        if self._scopes[-1].setdefault(name, values) is not values:
            raise self.error(f"{name} is defined twice", start)

    def _operation(self) -> Operation:
        start, names = self.position, []
        if self.sees("%"):
            names = self.separated(self._result_name)
            self.expect("=")
        at, quoted = self.location(), self.match(STRING)
        name = quoted[1:-1] if quoted else self.take(WORD, "an operation")
        operation = Operation(_SHORT_NAMES.get(name, name), at)
        if quoted:
            self._generic_form(operation)
        elif operation.name in self._forms:
            self.read(self._forms[operation.name], operation)
        elif self.at_end:
            raise self.expected("the rest of the operation")
        else:
            near = difflib.get_close_matches(name[:100].lower(), self._forms, n=1, cutoff=0.9)
            raise Unsupported(name, at, f"did you mean `{near[0]}`?" if near else None)
        self.skip_location()
        made, named = len(operation.types), sum(count for _, count in names)
        if names and named != made:
            raise self.error(f"`{name}` has {made} results, but {named} are named", start)
        remaining = iter(operation.types)
        for label, count in names or [("%", made)]:
            values = [Value(label, next(remaining), operation) for _ in range(count)]
            operation.results += values
            if names:
                self._define(label, values, start)
        return operation

    def _result_name(self) -> tuple[str, int]:
        name = self.take(NAME, "a name such as %x")
        return name, max(self.integer(), 1) if self.accept(":") else 1

    def _generic_form(self, operation: Operation) -> None:
        operation.operands = self.enclosed("(", self.operand)
        if self.accept("<"):
            operation.attributes = self.dictionary()
            self.expect(">")
        if self.sees("("):
            operation.regions = self.enclosed("(", self.region)
        self.read(": signature", operation)

    def read(self, form: Form, operation: Operation) -> None:
        if callable(form):
            form(self, operation)
            return
        words = form.split()
        while words:
            word = words.pop(0)
            if word == "[[" and not self.sees(words[0]):
                del words[: words.index("]]")]
            elif word not in ("[[", "]]"):
                self._word(word, operation)

    def _word(self, word: str, operation: Operation) -> None:
        operands, start, name = operation.operands, self.position, word[1:]
        match word[0], name:
            case "%", _:
                operands += self.operands() if name else [self.operand()]
            case "T", "*":
                self.types_of(operands)
            case "T", _:
                self.check_types([operands[int(name)]], [self.type()], start)
            case "S", "":
                self.check_types(operands, [self.type()] * len(operands), start)
            case "R", _:
                operation.types += self.separated(self.type) if name else [self.type()]
            case "=", _ if name:
                operation.types += self._implied(name, operation)
            case "$", _:
                operation.attributes[name] = self.attribute()
            case "~", _:
                quoted = self.match(STRING)
                operation.attributes[name] = (
                    quoted[1:-1] if quoted else self.take(WORD, f"a {name}")
                )
            case "&", _:
                opener = "(" if self.sees("(") else "["
                operation.attributes[name] = self.enclosed(opener, lambda: self._mixed(operands))
            case ":", "":
                while self.match(_FLAG):
                    pass
                self.any_attributes(operation)
                self.expect(":")
            case _ if word == "sizes":
                operands += self.sizes()
            case _ if word == "region":
                operation.regions.append(self.region())
            case _ if word == "signature":
                inputs, operation.types = self.function_type()
                self.check_types(operands, inputs, start)
            case _:
                self.expect(word)

    def _mixed(self, operands: list[Value]) -> int:
        if not self.sees("%"):
            return self.integer()
        operands.append(self.operand())
        return DYNAMIC

    def _implied(self, rule: str, operation: Operation) -> list[Type]:
        given = [value.type for value in operation.operands]
        if rule == "index":
            return [types.INDEX]
        if rule == "*" or rule.isdigit():
            return given if rule == "*" else [given[int(rule)]]
        first = given[0].held if isinstance(given[0], Handle) else given[0]
        if first is None:
            raise self.error(f"`{operation.name}` cannot take {given[0]}")
        if rule == "element":
            return [first if isinstance(given[0], Handle) else first.element]
        return [types.with_element(first, types.I1 if rule == "i1" else first.element.part)]
