"""The Prometheus metrics. They are updated once for a request or an answer, never for a token."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from edgellm.tasks.generate import Stats

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"edgellm_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, label: str) -> Histogram:
            return Histogram(f"edgellm_{name}", meaning, [label], registry=registry, buckets=SECONDS)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"edgellm_{name}", meaning, ["model"], registry=registry)

        self._requests = counter("requests", "HTTP requests. Status 499 is a hang-up.", "route", "status")
        self._seconds = histogram("request_seconds", "From a request's headers to the end of its response.", "route")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached or not.", "model")
        self._cached = counter("cached_tokens", "Tokens of prompts that were not computed again.", "model")
        self._generated = counter("generated_tokens", "Tokens of answers.", "model")
        self._first = histogram("time_to_first_token_seconds", "With the wait for a slot.", "model")
        self._between = histogram("time_per_output_token_seconds", "The mean of each answer.", "model")
        self.slots = gauge("slots", "Requests that can run together.")
        self.slots_in_use = gauge("slots_in_use", "Slots that a request holds.")
        self.waiting = gauge("requests_waiting", "Requests that are accepted and have no slot.")

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_answer(self, model: str, stats: Stats) -> None:
        if not stats.new_tokens:
            return
        self._prompt.labels(model).inc(stats.prompt_tokens)
        self._cached.labels(model).inc(stats.cached_tokens)
        self._generated.labels(model).inc(stats.new_tokens)
        self._first.labels(model).observe(stats.first_token_seconds)
        if stats.new_tokens > 1:
            self._between.labels(model).observe(stats.decode_seconds / (stats.new_tokens - 1))
