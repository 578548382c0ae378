"""An endpoint with the newest values. Prometheus keeps the history itself."""

import hmac
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rollstream.consumers.sinks.sink import Sink, Source, sink_names
from rollstream.monitor.points import Point
from rollstream.schemas.addresses import http_url
from rollstream.schemas.errors import InputError
from rollstream.store.disk import ensure_key

KEY_VARIABLE = "ROLLSTREAM_PROMETHEUS_KEY"
KEY_FILE = "prometheus.key"
_HELP = {
    "train": "The newest step's numbers.",
    "rollout": "Means over the newest step's rollouts, trained or dropped.",
    "drops": "The groups that were dropped in the newest step, by reason.",
    "eval": "The newest evaluation on held-out data.",
}


def open_sink(source: Source) -> Sink:
    return _Endpoint(source)


def _with_key(app: WSGIApplication, key: str) -> WSGIApplication:
    def guarded(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        given = request.get("HTTP_AUTHORIZATION", "").encode("latin-1")
        if hmac.compare_digest(given, b"Bearer " + os.fsencode(key)):
            return app(request, respond)
        respond("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
        return [f"send the key in {KEY_VARIABLE}, or else in sinks/{KEY_FILE}\n".encode()]

    return guarded


class _Endpoint(Collector):
    resume_at = 0

    def __init__(self, source: Source) -> None:
        self._run = source.recipe.run.name
        self._newest: dict[str, dict[str, float]] = {}
        registry = CollectorRegistry()
        registry.register(self)
        host, port = source.recipe.sinks.prometheus.host, source.recipe.sinks.prometheus.port
        assert port is not None
        given, file = os.environ.get(KEY_VARIABLE, "").strip(), source.folder / KEY_FILE
        key = given or ensure_key(file, partial(secrets.token_hex, 32))
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(
                f"cannot listen on {host}:{port} ({error.strerror}): set another "
                "sinks.prometheus.port or sinks.prometheus.host"
            ) from None
        self._server.set_app(_with_key(make_wsgi_app(registry), key))  # before it has any values
        holder = KEY_VARIABLE if given else file
        self.where = f"{http_url(host, port)}/metrics (its key is in {holder})"

    def send(self, points: Sequence[Point]) -> None:
        newest = dict(self._newest)
        for point in points:
            sections: dict[str, dict[str, float]] = {}
            for name, value in sink_names(point).items():
                section, _, rest = name.partition("/")
                sections.setdefault(section, {"version": point.version})[rest] = value
            newest |= sections
        self._newest = newest  # replaced whole, since a scrape may be reading it in another thread

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for section, values in self._newest.items():
            # A label takes any text, such as `pass@4`, which a metric's name does not.
            gauge = GaugeMetricFamily(
                f"rollstream_{section}", _HELP[section], labels=["run", "name"]
            )
            for name, value in values.items():
                gauge.add_metric([self._run, name], value)
            yield gauge

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
