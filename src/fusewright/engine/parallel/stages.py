"""One rank's forward pass: its stages in a row, with an all-reduce between each and the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fusewright.backends.interface import Memory
from fusewright.driver.executable import Executable, runner_of
from fusewright.driver.runner import Runner
from fusewright.explain.records import KernelReport
from fusewright.explain.report import Report
from fusewright.ir.signature import Parameter
from fusewright.tensor.trace import Spec, spec

if TYPE_CHECKING:
    from fusewright.engine.parallel.ranks import Collectives


def donated(runner: Runner) -> list[Parameter]:
    """The arguments that are updated in place, which in a model are its states."""
    return [runner.signature.parameters[i] for i in sorted(runner.compiled.donated)]


class Stages:
    """A rank's stages, which are called, recorded and explained as one executable is."""

    def __init__(self, collectives: Collectives, stages: Sequence[tuple[Executable, list[str]]]):
        """Each executable comes with the names of its first results, which later ones take."""
        self.collectives, self._stages = collectives, stages
        runners = [runner_of(executable) for executable, _ in stages]
        self.backend, self.target = runners[0].backend, runners[0].backend.name
        self.states = [*{x.name: x for runner in runners for x in donated(runner)}.values()]
        self.weights = [x for runner in runners for x in runner.weights]
        made = {name for _, outputs in stages for name in outputs}
        taken = {x.name: x for runner in runners for x in runner.signature.parameters}
        self.parameters = [x for name, x in taken.items() if name not in made]

    def __call__(self, *args: Memory) -> list[Memory]:
        def run(executable: Executable, args: list[Memory], is_last: bool) -> Sequence[Memory]:
            results: Sequence[Memory] = executable(*args)
            if not is_last:
                self.collectives.all_reduce(results[0])
            return results

        return self._for_each_stage(args, run)

    def record(self, *args: Memory) -> tuple[Callable[[], None], list[Memory]]:
        """Each stage is a replay of its own, so that torch's watchdog sees every all-reduce."""
        steps: list[Callable[[], None]] = []

        def record(executable: Executable, args: list[Memory], is_last: bool) -> Sequence[Memory]:
            replay, results = runner_of(executable).record(*args)
            steps.append(replay)
            if not is_last:
                steps.append(lambda: self.collectives.all_reduce(results[0]))
            return results

        def replay() -> None:
            with self.backend.active():
                for step in steps:
                    step()

        return replay, self._for_each_stage(args, record)

    def explain(self, *specs: Spec) -> Report:
        reports: list[Report] = []
        kernels: list[KernelReport] = []
        nbytes = 0

        def explain(executable: Executable, args: list[Spec], is_last: bool) -> Sequence[Spec]:
            nonlocal nbytes
            plan = runner_of(executable).plan
            sizes = plan.signature.sizes([[x.offset for x in each.shape] for each in args])
            results = [spec(x.shape_at(sizes), x.dtype) for x in plan.results]
            reports.append(executable.explain(*args))
            kernels.extend(reports[-1].kernels)
            if not is_last:
                nbytes = math.prod(x.offset for x in results[0].shape) * results[0].dtype.itemsize
                kernels.append(self._all_reduce_report(nbytes))
            return results

        self._for_each_stage(specs, explain)
        return replace(
            reports[0],
            sizes={name: size for x in reports for name, size in x.sizes.items()},
            temp_bytes=max(x.temp_bytes for x in reports) + 2 * nbytes,
            kernels=kernels,
        )

    def _all_reduce_report(self, count: int) -> KernelReport:
        how = f"by {self.collectives.kind}, over {self.collectives.ranks.count} ranks"
        reason = "each rank has only a part of the sum"
        return KernelReport("all-reduce", (), (), count, count, 0, "f32", reason, (how,), "", "")

    def _for_each_stage(
        self, args: Sequence[Any], run: Callable[[Executable, list[Any], bool], Sequence[Any]]
    ) -> list[Any]:
        """Calls `run(executable, its arguments, is_last)`, and gives the last stage's results."""
        values = dict(zip((x.name for x in self.parameters), args, strict=True))
        for number, (executable, outputs) in enumerate(self._stages, 1):
            taken = [values[x.name] for x in runner_of(executable).signature.parameters]
            results = run(executable, taken, number == len(self._stages))
            values.update(zip(outputs, results, strict=False))
        return list(results)
