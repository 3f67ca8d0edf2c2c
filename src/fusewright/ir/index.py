"""The index algebra: sizes and indices as integer polynomials, kept in one canonical form.

An `Index` is a sum of terms, and a term is an integer times a product of *atoms*. An atom is
whatever a polynomial cannot express: a size known at call time (`Symbol`), a loop variable (`Var`),
a quotient (`Div`), a remainder (`Mod`), a `Clamp`, or a position read from data (`Loaded`).
Python's operators build indices and simplify them at once. They are interned, so `a is b` means
that two indices are equal. The converse is not promised: where the rules miss an equality, the
result is a missed optimization or a check at call time.

Every atom is non-negative and has an upper bound, which is how `at_most` proves inequalities.
Callers must keep the numerators of `//` and `%` non-negative too, so that C and Python agree on
them.

`x // by` and `x % by` first take out of `x` the terms that are multiples of `by`. Then
`QUOTIENT_RULES` or `REMAINDER_RULES` try the rest, and only if none applies does a `Div` or a `Mod`
remain. Here a vector of 8 lanes reads a weight that has one scale for each 32 values:

>>> step, lane = var("step", 100), var("lane", 8)
>>> k = step * 8 + lane
>>> k // 8  # The multiple comes out, and `lane // 8` is 0.
step
>>> k // 32  # No lane in it, so the vector loads one scale.
(step//4)
>>> k % 32  # The lane has stride 1, so the load is contiguous.
(step%4)*8 + lane

A reshape cuts an offset into *digits*, such as `k // 32` and `k % 32`. A sum that holds
neighbouring digits, each at its place value, joins them again. So a reshape and its inverse cancel:

>>> k // 32 * 32 + k % 32 is k
True

The classes and the rules build each other, which is why they share a file.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from fusewright.concurrency import cached_property
from fusewright.errors import Error
from fusewright.ir.interned import Interned

LARGEST_SIZE = 2**31 - 1
"""The default upper bound of a symbolic size, so that a size fits in 32 bits."""

MAX_TERMS, MAX_DEGREE, MAX_KEY = 1024, 64, 1 << 20
"""Limits on a formula's terms, the factors of a term, and the characters of an atom's text."""

_serial = itertools.count()
_memo = lru_cache(maxsize=1 << 16)


class TooIntricate(Error):
    """Each product or quotient can double a formula, so a short program could fill any memory."""

    def __init__(self) -> None:
        super().__init__(
            f"the formula of a size or an index passes {MAX_TERMS} terms, {MAX_DEGREE} "
            f"factors or {MAX_KEY:,} characters"
        )


class Arithmetic:
    """Integer operators for atoms and indices alike."""

    def __add__(self, other: IndexLike) -> Index:
        return _binary(_add, self, other)

    def __radd__(self, other: IndexLike) -> Index:
        return _binary(_add, other, self)

    def __sub__(self, other: IndexLike) -> Index:
        return _binary(_subtract, self, other)

    def __rsub__(self, other: IndexLike) -> Index:
        return _binary(_subtract, other, self)

    def __mul__(self, other: IndexLike) -> Index:
        return _binary(_multiply, self, other)

    def __rmul__(self, other: IndexLike) -> Index:
        return _binary(_multiply, other, self)

    def __floordiv__(self, other: IndexLike) -> Index:
        return _binary(_divide, self, other)

    def __rfloordiv__(self, other: IndexLike) -> Index:
        return _binary(_divide, other, self)

    def __mod__(self, other: IndexLike) -> Index:
        return _binary(_modulo, self, other)

    def __rmod__(self, other: IndexLike) -> Index:
        return _binary(_modulo, other, self)

    def __neg__(self) -> Index:
        return self * -1


class IndexWrapper(Arithmetic):
    """An index behind other operators, such as `tensor.sizes.Size`. It need not be hashable."""

    def __init__(self, index: Index):
        self.index = index


IndexLike: TypeAlias = Arithmetic | int


class Atom(Interned, Arithmetic):
    """A factor of a polynomial's term."""

    key: str
    """The atom's text. Sorting by it is the same in every process, so code is reproducible."""
    operands: tuple[Index, ...] = ()
    free: frozenset[Var] = frozenset()
    """The loop variables that the atom depends on."""
    varies: bool = True
    """False if the atom depends on sizes alone, and so has one value during a call."""
    high: int
    """An upper bound that holds at every call."""

    def _derive(self, key: str, *operands: Index) -> None:
        if len(key) > MAX_KEY:
            raise TooIntricate
        self.key, self.operands = key, operands
        self.free = frozenset().union(*(x.free for x in operands))
        self.varies = any(x.varies for x in operands)

    def upper(self) -> Index:
        """An upper bound in terms of sizes: `n - 1` for a loop variable of extent `n`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.key


class Symbol(Atom):
    """A size known at call time, between `low` and `high`.

    The user's `name` stands for `step` times this atom. `fw.dim("k", multiple_of=32)` is thus the
    polynomial `32 * (k/32)`, and its divisibility needs no rule of its own.
    """

    def _setup(self, name: str, low: int, high: int, step: int) -> None:
        self.name, self.low, self.high, self.step = name, low, high, step
        self.key, self.varies = name if step == 1 else f"({name}/{step})", False


class Var(Atom):
    """A loop variable, which runs from 0 to `extent - 1`."""

    def _setup(self, name: str, extent: Index) -> None:
        self.name = self.key = name
        self.extent, self.high = extent, max(extent.high - 1, 0)
        self.free = frozenset([self])

    def upper(self) -> Index:
        return self.extent.upper - 1


class Div(Atom):
    """`x // by`, where no rule simplifies it."""

    def _setup(self, x: Index, by: Index) -> None:
        self._derive(f"({x.parenthesized}//{by.parenthesized})", x, by)
        self.x, self.by, self.high = x, by, max(x.high, 0) // max(by.low, 1)

    def upper(self) -> Index:
        by = as_index(max(self.by.low, 1)) if self.by.varies else self.by
        whole = exact_quotient(self.x.upper + 1, by)
        return self.x.upper // by if whole is None else whole - 1


class Mod(Atom):
    """`x % by`, where no rule simplifies it."""

    def _setup(self, x: Index, by: Index) -> None:
        self._derive(f"({x.parenthesized}%{by.parenthesized})", x, by)
        self.x, self.by, self.high = x, by, max(by.high - 1, 0)

    def upper(self) -> Index:
        return self.by.upper - 1


class Clamp(Atom):
    """`max(0, min(x, top))`, or `max(0, x)` if there is no top."""

    def _setup(self, x: Index, top: Index | None) -> None:
        operands = (x,) if top is None else (x, top)
        self._derive(f"clamp({', '.join(map(str, operands))})", *operands)
        self.x, self.top, self.high = x, top, max(min(each.high for each in operands), 0)

    def upper(self) -> Index:
        return clamp(self.x.upper) if self.top is None else self.top.upper


class Loaded(Atom):
    """An index computed from data, as in a gather: the scalar expression `value`.

    Outside `0 <= value < limit` it reads as 0, cancels any store that it addresses, and is
    reported. A `trusted` one was proved to be in range by whatever stored it. It is only clamped,
    because an empty tensor's padding may hold anything.
    """

    def _setup(self, value: Any, limit: Index, trusted: bool) -> None:
        self.value, self.limit, self.trusted = value, limit, trusted
        self.high = max(limit.high - 1, 0)
        self.key, self.free, self.operands = f"~{next(_serial):012}", value.free, (limit,)

    @property
    def fits(self) -> bool:
        """Whether the value's type or arithmetic keeps it in range."""
        low, high = self.value.bounds
        return bool(low >= 0 and high < self.limit.low)

    @property
    def checked(self) -> bool:
        """Whether kernels must test the value, and report it if it is out of range."""
        return not self.fits and not self.trusted

    def upper(self) -> Index:
        return self.limit - 1


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]
"""The coefficient of each product of atoms. The empty product has the constant term."""


class Index(Interned, Arithmetic):
    """A sum of products of atoms. Build one with operators, never directly.

    `low` and `high` bound it at every call. `offset` is its constant term, and `constant` is its
    value if it has no other term, or else None. `free` and `varies` are as for an `Atom`.
    """

    def _setup(self, *terms: tuple[Monomial, int]) -> None:
        self.terms: Terms = dict(terms)
        self.atoms = tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))
        self.free: frozenset[Var] = frozenset().union(*(atom.free for atom in self.atoms))
        self.varies: bool = any(atom.varies for atom in self.atoms)
        self.offset: int = self.terms.get((), 0)
        self.constant: int | None = None if self.atoms else self.offset
        self.low = self.high = 0
        for monomial, scale in terms:
            least = scale * math.prod(a.low if isinstance(a, Symbol) else 0 for a in monomial)
            most = scale * math.prod(a.high for a in monomial)
            self.low += min(least, most)
            self.high += max(least, most)

    @cached_property
    def atom(self) -> Atom | None:
        """The atom, if the index is nothing more."""
        return self.atoms[0] if self.terms == {self.atoms[:1]: 1} and self.atoms else None

    @cached_property
    def every_atom(self) -> tuple[Atom, ...]:
        """Atoms at any depth, inner ones first. It does not enter loaded values."""
        inner = (a for atom in self.atoms for x in atom.operands for a in x.every_atom)
        return tuple(dict.fromkeys((*inner, *self.atoms)))

    @cached_property
    def tree_size(self) -> int:
        """How many atoms its text spells out. A size counts once, as no pass can shorten it."""
        atoms = (atom for monomial in self.terms for atom in monomial)
        return sum(1 + sum(x.tree_size for x in atom.operands if atom.varies) for atom in atoms)

    @cached_property
    def loaded(self) -> list[Loaded]:
        return [atom for atom in self.every_atom if isinstance(atom, Loaded)]

    @cached_property
    def upper(self) -> Index:
        """An upper bound in terms of sizes, with no loop variable or loaded index in it."""
        if not self.varies:
            return self
        total = ZERO
        for monomial, scale in self.terms.items():
            if scale > 0 or not any(atom.varies for atom in monomial):
                total += product(a.upper() if a.varies else a for a in monomial) * scale
        return total

    def stride(self, var: Atom) -> Index | None:
        """The step for each unit of `var`, or None if the index is not linear in it."""
        step: Terms = {}
        for monomial, scale in self.terms.items():
            using = [atom for atom in monomial if atom is var or var in atom.free]
            if using == [var]:
                step[tuple(atom for atom in monomial if atom is not var)] = scale
            elif using:
                return None
        return _from_terms(step)

    def map_atoms(self, replace: Callable[[Atom], IndexLike]) -> Index:
        """The same polynomial with each atom replaced, simplified again."""
        return _substitute(self, *[as_index(replace(atom)) for atom in self.atoms])

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        """The value, given integers or NumPy arrays for symbols, variables and loaded atoms."""
        known = {a: values[a] if a in values else _evaluate_atom(a, values) for a in self.atoms}
        return sum(math.prod((known[a] for a in m), start=c) for m, c in self.terms.items())

    @cached_property
    def typical(self) -> int:
        """The value of a size when each symbol is about 1000, for comparing costs."""
        symbols = (atom for atom in self.every_atom if isinstance(atom, Symbol))
        return int(self.evaluate({s: min(max(1009, s.low), s.high) for s in symbols}))

    def format(self, name: Callable[[Atom], str]) -> str:
        """Infix text that is valid C and Python, given the text of each atom."""
        text = ""
        for monomial, scale in self.terms.items():
            factors = [name(atom) for atom in monomial]
            if abs(scale) != 1 or not factors:
                factors.append(str(abs(scale)))
            sign = (" - " if scale < 0 else " + ") if text else ("-" if scale < 0 else "")
            text += sign + "*".join(factors)
        return text or "0"

    @property
    def parenthesized(self) -> str:
        return str(self) if self.atom or not self.atoms else f"({self})"

    def __repr__(self) -> str:
        if len(self.atoms) == 1 and isinstance(only := self.atoms[0], Symbol):  # noqa: SIM102
            if self.terms == {(only,): only.step}:
                return only.name
        return self.format(repr)


@_memo
def _substitute(x: Index, *replacements: Index) -> Index:
    """`x` with each of `x.atoms` replaced by the index at the same position."""
    new = dict(zip(x.atoms, replacements, strict=True))
    if all(index.atom is atom for atom, index in new.items()):
        return x
    return total(product(new[a] for a in m) * scale for m, scale in x.terms.items())


def _evaluate_atom(atom: Atom, values: Mapping[Any, Any]) -> Any:
    # Written without branches, so that it serves integers and arrays.
    x, *rest = (operand.evaluate(values) for operand in atom.operands)
    if isinstance(atom, Clamp):
        x = x - (x - rest[0]) * (x > rest[0]) if rest else x
        return x * (x > 0)
    by = rest[0] + (rest[0] == 0)
    return x // by if isinstance(atom, Div) else x % by


def _sort_key(atom: Atom) -> tuple[str, int]:
    return atom.key, atom.high


def _from_terms(terms: Terms) -> Index:
    """The canonical form: no zero terms, the others sorted, and the constant last."""
    kept = ((monomial, scale) for monomial, scale in terms.items() if scale)
    return Index(*sorted(kept, key=lambda term: (not term[0], [_sort_key(a) for a in term[0]])))


ZERO = _from_terms({})
ONE = _from_terms({(): 1})


# Building indices, and proving things about them.


def as_index(value: IndexLike) -> Index:
    if type(value) is Index:
        return value
    return value.index if isinstance(value, IndexWrapper) else _new_index(value)


@_memo
def _new_index(value: IndexLike) -> Index:
    """An integer or an atom as an index. An atom with one possible value becomes that value."""
    if isinstance(value, Var) and value.extent is ONE:
        return ZERO
    if isinstance(value, Symbol) and value.low == value.high:
        return as_index(value.low)
    if isinstance(value, Atom):
        return _from_terms({(value,): 1})
    return _from_terms({(): value.__index__()})  # type: ignore[union-attr]


def var(name: str, extent: IndexLike) -> Var:
    return Var(name, as_index(extent))


def total(parts: Iterable[IndexLike]) -> Index:
    terms: Terms = {}
    for part in parts:
        for monomial, scale in as_index(part).terms.items():
            terms[monomial] = terms.get(monomial, 0) + scale
    return _rejoin_digits(_from_terms(terms))


def product(factors: Iterable[IndexLike]) -> Index:
    result = ONE
    for factor in factors:
        result = _multiply(result, as_index(factor))
    return result


def at_most(a: IndexLike, b: IndexLike) -> bool:
    """Whether `a <= b` can be proved. False does not mean that `a > b`."""
    excess = _subtract(as_index(a), as_index(b))
    return excess.high <= 0 or excess.upper.high <= 0


def within(x: Index, limit: IndexLike) -> bool:
    """Whether `0 <= x < limit` can be proved."""
    return at_most(0, x) and at_most(x + 1, limit)


def clamp(x: IndexLike, top: IndexLike | None = None) -> Index:
    """`max(0, min(x, top))`."""
    x = as_index(x)
    if at_most(x, 0):
        return ZERO
    if top is None or at_most(x, top):
        return x if at_most(0, x) else as_index(Clamp(x, None))
    return clamp(top) if at_most(top, x) else as_index(Clamp(x, as_index(top)))


def ceil_div(x: IndexLike, by: int) -> Index:
    return (as_index(x) + (by - 1)) // by


def exact_quotient(x: Index, by: Index) -> Index | None:
    """`x / by` if `by` divides `x` as a polynomial, or else None."""
    quotient, rest = _split(x, by)
    return quotient if rest is ZERO and by is not ZERO else None


def linearize(indices: Sequence[IndexLike], shape: Sequence[IndexLike]) -> Index:
    """The row-major offset of an element."""
    return _linearize(tuple(map(as_index, indices)), tuple(map(as_index, shape)))


@_memo
def _linearize(indices: tuple[Index, ...], shape: tuple[Index, ...]) -> Index:
    return total(product((index, *shape[axis + 1 :])) for axis, index in enumerate(indices))


def delinearize(flat: IndexLike, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The indices of the element at a row-major offset, which must lie inside `shape`."""
    if ZERO in shape:
        return (ZERO,) * len(shape)
    first = next((axis for axis, size in enumerate(shape) if size is not ONE), 0)
    steps = [as_index(flat) // product(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(step if axis == first else step % shape[axis] for axis, step in enumerate(steps))


# Addition and multiplication.


def _binary(apply: Callable[[Index, Index], Index], a: Any, b: Any) -> Index:
    if type(a) is Index and type(b) is Index:
        return apply(a, b)
    if type(a) is Index and type(b) is int:
        return apply(a, _new_index(b))
    for operand in (a, b):
        if not isinstance(operand, Arithmetic) and not hasattr(type(operand), "denominator"):
            return NotImplemented  # type: ignore[no-any-return]
    return apply(as_index(a), as_index(b))


@_memo
def _add(a: Index, b: Index) -> Index:
    return total((a, b))


@_memo
def _subtract(a: Index, b: Index) -> Index:
    return total((a, -b))


@_memo
def _multiply(a: Index, b: Index) -> Index:
    terms: Terms = {}
    if (len(a.terms) - 1) * (len(b.terms) - 1) > MAX_TERMS:
        raise TooIntricate
    for (left, p), (right, q) in itertools.product(a.terms.items(), b.terms.items()):
        monomial = tuple(sorted(left + right, key=_sort_key))
        if len(monomial) > MAX_DEGREE or (p * q).bit_length() > 64 * MAX_DEGREE:
            raise TooIntricate
        terms[monomial] = terms.get(monomial, 0) + p * q
    return _from_terms(terms)


# Division and remainder.


def _has_terms(x: Index, part: Index) -> bool:
    return all(x.terms.get(monomial) == scale for monomial, scale in part.terms.items())


def _without_terms(x: Index, part: Index) -> Index:
    return _from_terms({m: scale for m, scale in x.terms.items() if m not in part.terms})


def _cofactor(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial / factors`, or None if it lacks one of them."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@_memo
def _split(x: Index, by: Index) -> tuple[Index, Index]:
    """`(q, r)` with `x == q*by + r`, where `q*by` is made of whole terms of `x`."""
    quotient: Terms = {}
    if by is ZERO:
        return ZERO, x
    lead, lead_scale = max(by.terms.items(), key=lambda term: len(term[0]))
    for monomial, scale in list(x.terms.items()):
        rest = _cofactor(monomial, lead)
        if rest is not None and scale % lead_scale == 0:
            multiple = _multiply(_from_terms({rest: scale // lead_scale}), by)
            if _has_terms(x, multiple):
                quotient[rest], x = scale // lead_scale, _without_terms(x, multiple)
    return _from_terms(quotient), x


def _take_multiples(x: Index, by: Index) -> tuple[Index, Index]:
    """Like `_split`, but it also divides the constant term, and `r` is provably non-negative.

    For `8*i + j + 19` by 8 that is `(i + 2, j + 3)`. For `8*i - j` it is `(0, 8*i - j)`, because
    `-j` is no valid numerator.
    """
    quotient, rest = _split(x, by)
    if by.constant:
        quotient, rest = quotient - quotient.offset, rest - rest.offset + x.offset
        carry = x.offset // by.constant
        if at_most(0, rest - carry * by.constant):
            return quotient + carry, rest - carry * by.constant
    return (quotient, rest) if at_most(0, rest) else (ZERO, x)


def _lane_splits(x: Index, by: Index) -> Iterator[tuple[Index, Index, Index, Index]]:
    """Yields `(a, step, lane, groups)` with `x == a*step + lane` and `by == step*groups`.

    In each, `0 <= lane < step`. For `8*a + lane` by 32, `step` is 8 and `groups` is 4.
    """
    if len(by.terms) != 1:
        return
    ((by_atoms, by_scale),) = by.terms.items()
    for monomial, scale in sorted(x.terms.items(), key=lambda term: -abs(term[1])):
        shared = tuple(atom for atom in dict.fromkeys(by_atoms) if atom in monomial)
        step = _from_terms({shared: math.gcd(scale, by_scale)})
        if monomial and step is not ONE and step is not by:
            a, lane = _take_multiples(x, step)
            if within(lane, step):
                yield a, step, lane, _split(by, step)[0]


Rule: TypeAlias = Callable[[Index, Index], Index | None]
"""Takes `x` and `by`, and gives a simpler `x // by` or `x % by`, or None if it does not apply."""


def small_quotient(x: Index, by: Index) -> Index | None:
    """`x // by` is 0 if `x` stays below the divisor."""
    return ZERO if within(x, by) else None


def lanes_share_a_group(x: Index, by: Index) -> Index | None:
    """`(8*a + lane) // 32` is `a // 4`: a run that cannot straddle two groups has one quotient."""
    return next((a // groups for a, _, _, groups in _lane_splits(x, by)), None)


def quotient_of_quotient(x: Index, by: Index) -> Index | None:
    """`x // 4 // 8` is `x // 32`: two divisions in a row are one."""
    inner = x.atom
    return inner.x // (inner.by * by) if isinstance(inner, Div) else None


def quotient_of_remainder(x: Index, by: Index) -> Index | None:
    """`x % 32 // 8` is `x // 8 % 4`: a digit gets one spelling, the one that shows its period."""
    if isinstance(inner := x.atom, Mod) and (groups := exact_quotient(inner.by, by)):
        return inner.x // by % groups
    return None


def small_remainder(x: Index, by: Index) -> Index | None:
    """`x % by` is `x` if `x` stays below the divisor."""
    return x if within(x, by) else None


def lanes_wrap_together(x: Index, by: Index) -> Index | None:
    """`(8*a + lane) % 32` is `a % 4 * 8 + lane`: a run inside one group stays contiguous."""
    return next((a % groups * step + lane for a, step, lane, groups in _lane_splits(x, by)), None)


def remainder_of_remainder(x: Index, by: Index) -> Index | None:
    """`(x % 32 + y) % 8` is `(x + y) % 8`: wrapping at a multiple first changes nothing."""
    for monomial, scale in x.terms.items():
        inner = monomial[0] if len(monomial) == 1 and scale > 0 else None
        if isinstance(inner, Mod) and exact_quotient(inner.by * scale, by):
            return (x + (inner.x - inner) * scale) % by
    return None


QUOTIENT_RULES: tuple[Rule, ...] = (
    small_quotient,
    lanes_share_a_group,
    quotient_of_quotient,
    quotient_of_remainder,
)
REMAINDER_RULES: tuple[Rule, ...] = (small_remainder, lanes_wrap_together, remainder_of_remainder)


def _first_match(rules: Iterable[Rule], x: Index, by: Index) -> Index | None:
    return next((found for rule in rules if (found := rule(x, by)) is not None), None)


@_memo
def _divide(x: Index, by: Index) -> Index:
    if by is ZERO:
        return ZERO  # Only an empty tensor has such an index.
    if (whole := exact_quotient(x, by)) is not None:
        return whole
    quotient, rest = _take_multiples(x, by)
    return quotient + (_first_match(QUOTIENT_RULES, rest, by) or Div(rest, by))


@_memo
def _modulo(x: Index, by: Index) -> Index:
    if by is ZERO or exact_quotient(x, by) is not None:
        return ZERO
    rest = _take_multiples(x, by)[1]
    return _first_match(REMAINDER_RULES, rest, by) or as_index(Mod(rest, by))


# Putting quotients and remainders together again.


@_memo
def _higher_digits(digit: Mod) -> tuple[Index, ...]:
    """The ways in which `x // by` may be spelled, given the digit `x % by`.

    There can be several, because `(a + y // c) // by` is also `(a*c + y) // (c*by)`.
    """
    inner = (a for a in digit.x.atoms if isinstance(a, Div) and digit.x.terms.get((a,)) == 1)
    flat = (((digit.x - a) * a.by + a.x) // (a.by * digit.by) for a in inner)
    return tuple(dict.fromkeys((digit.x // digit.by, *flat)))


@_memo
def _rejoin_digits(x: Index) -> Index:
    """Join neighbouring digits in a sum, so that a reshape and its inverse cancel.

    For each term `w * (y % a)`, it looks for the digit above at `a` times the weight. With
    `w * a * (y // a)` the two become `w * y`. With `w * a * (y // a % b)` they become
    `w * (y % (a*b))`, unless the rules would take that apart again. The addition at the end joins
    any further digits.
    """
    digits = [atom for atom in x.atoms if isinstance(atom, Mod)]
    for (monomial, scale), low in itertools.product(x.terms.items(), digits):
        if len(x.terms) < 2 or (rest := _cofactor(monomial, (low,))) is None:
            continue
        weight, others = _from_terms({rest: scale}), (digit for digit in digits if digit is not low)
        for high, above in itertools.product((None, *others), _higher_digits(low)):
            if high is not None and above % high.by is not as_index(high):
                continue
            upper_part = weight * low.by * (high or above)
            if upper_part is not ZERO and _has_terms(x, upper_part):
                joined = low.x if high is None else low.x % (low.by * high.by)
                if high is None or len(joined.terms) == 1:
                    untouched = _without_terms(_without_terms(x, upper_part), weight * low)
                    return untouched + weight * joined
    return x
