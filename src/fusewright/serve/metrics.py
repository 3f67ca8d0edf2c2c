"""What `/metrics` tells Prometheus."""

from __future__ import annotations

from collections.abc import Callable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from fusewright.engine.loop import Usage

_SECONDS = [x * 10.0**power for power in range(-3, 3) for x in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fusewright_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            name = f"fusewright_{name}_seconds"
            return Histogram(name, meaning, buckets=_SECONDS, registry=registry)

        self.responses = counter("responses", "HTTP responses that were begun.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompts' tokens, for each sequence.")
        self.cached_tokens = counter("cached_tokens", "Those that the prefix cache had.")
        self.generated_tokens = counter("generated_tokens", "Generated tokens.")
        self.drafted_tokens = counter("drafted_tokens", "Guessed tokens that steps have tried.")
        self.accepted_tokens = counter("accepted_tokens", "Those that were right.")
        self.first_token = seconds("time_to_first_token", "From a request to its first token.")
        self.next_token = seconds("time_between_tokens", "From a sequence's token to its next.")

    def watch(self, usage: Callable[[], Usage], waiting: Callable[[], int]) -> None:
        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"fusewright_{name}", meaning, registry=self._registry).set_function(read)

        def share() -> float:
            return (now := usage()).held_bytes / now.budget_bytes

        gauge("queue_length", "Sequences that wait for their turn.", waiting)
        gauge("running", "Sequences in the engine's steps.", lambda: usage().running)
        gauge("kv_cache_usage_ratio", "The share of the budget that those hold.", share)
        gauge("kv_cache_held_bytes", "What they hold.", lambda: usage().held_bytes)
        gauge("kv_cache_allocated_bytes", "With cached prefixes.", lambda: usage().allocated_bytes)
        gauge("kv_cache_budget_bytes", "The most it may take.", lambda: usage().budget_bytes)

    def text(self) -> bytes:
        return generate_latest(self._registry)
