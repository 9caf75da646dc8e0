"""Error trackers, tracing and metrics."""

from case import Case

SENTRY = """
import sentry_sdk
sentry_sdk.init(dsn=f"http://key@127.0.0.1:{os.environ['PORT']}/1", traces_sample_rate=1.0)
"""
ROLLBAR = """
import rollbar
rollbar.init("token", "test", endpoint=os.environ["URL"] + "/")
"""
BUGSNAG = """
import bugsnag
bugsnag.configure(api_key="0" * 32, endpoint=os.environ["URL"], session_endpoint=os.environ["URL"], max_breadcrumbs=0)
"""
TRACING = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider(resource=Resource.create({"service.name": "shop"}))
exporter = OTLPSpanExporter(endpoint=os.environ["URL"] + "/v1/traces")
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=300))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("shop")
"""
OTLP = "opentelemetry.exporter.otlp.proto.http"
TRACING_MODULES = f"opentelemetry.sdk.trace opentelemetry.sdk.trace.export {OTLP}.trace_exporter"

CASES = {
    "sentry": Case(
        "sentry_sdk",
        SENTRY
        + """
def same(): return sorted(sentry_sdk.get_client().integrations)
def own(): return {"trace": sentry_sdk.get_traceparent().split("-")[0]}
def send(text): sentry_sdk.capture_message(text)
""",
        server="http",
    ),
    "sentry-logging": Case(
        "sentry_sdk",
        """
        import logging, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        sentry_sdk.init(
            dsn=f"http://key@127.0.0.1:{os.environ['PORT']}/1",
            integrations=[LoggingIntegration(level=None, event_level=logging.ERROR)],
            auto_enabling_integrations=False,
            max_breadcrumbs=0,
        )
        def send(text): logging.getLogger("shop").error(text)
        """,
        server="http",
    ),
    "rollbar": Case(
        "rollbar",
        ROLLBAR + "def send(text): rollbar.report_message(text)",
        server="http",
    ),
    "bugsnag": Case(
        "bugsnag",
        BUGSNAG + "def send(text): bugsnag.notify(Exception(text))",
        left="bugsnag",  # it takes over sys.excepthook as it is imported
        server="http",
    ),
    "opentelemetry-traces": Case(
        TRACING_MODULES,
        TRACING
        + """
def same(): return provider.resource.attributes["service.name"]
def own():
    context = tracer.start_span("probe").get_span_context()
    instance = provider.resource.attributes.get("service.instance.id", os.getpid())
    return {"trace": context.trace_id, "span": context.span_id, "instance": instance}
def send(text): tracer.start_span(text).end()
""",
        expect="shop",
        server="http",
    ),
    "opentelemetry-instrumentor": Case(
        f"{TRACING_MODULES} opentelemetry.instrumentation.requests requests",
        TRACING
        + """
import requests
from opentelemetry.instrumentation.requests import RequestsInstrumentor
RequestsInstrumentor().instrument()
def own(): return {"parent": requests.get(os.environ["URL"]).request.headers["traceparent"]}
def send(text): requests.get(f"{os.environ['URL']}/{text}")  # only its span has this in a body
""",
        server="http",
    ),
    "opentelemetry-metrics": Case(
        f"opentelemetry.sdk.metrics {OTLP}.metric_exporter",
        """
        from opentelemetry import metrics
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.sdk.metrics import Counter, MeterProvider
        from opentelemetry.sdk.metrics.export import AggregationTemporality, PeriodicExportingMetricReader
        exporter = OTLPMetricExporter(
            endpoint=os.environ["URL"] + "/v1/metrics",
            preferred_temporality={Counter: AggregationTemporality.DELTA},
        )
        reader = PeriodicExportingMetricReader(exporter, export_interval_millis=300)
        metrics.set_meter_provider(MeterProvider(metric_readers=[reader]))
        orders = metrics.get_meter("shop").create_counter("orders")
        def send(text): orders.add(1, {"text": text})
        """,
        server="http",
    ),
    "prometheus": Case(
        "prometheus_client",
        """
        from prometheus_client import REGISTRY, Counter, start_http_server
        orders = Counter("orders", "Orders taken")
        orders.inc()
        server, thread = start_http_server(0, addr="127.0.0.1")
        def same():
            from urllib.request import urlopen
            page = urlopen(f"http://127.0.0.1:{server.server_port}").read().decode()
            return ["orders_total 1.0" in page, "process_open_fds" in page]
        def own(): return {"created": REGISTRY.get_sample_value("orders_created")}
        """,
        expect=[True, True],
    ),
    "prometheus-multiprocess": Case(
        "prometheus_client",
        """
        os.makedirs("metrics", exist_ok=True)
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = "metrics"
        from prometheus_client import Counter, multiprocess
        orders = Counter("orders", "Orders taken")
        def same():
            orders.inc()
            (metric,) = multiprocess.MultiProcessCollector.merge([f"metrics/counter_{os.getpid()}.db"])
            return [sample.value for sample in metric.samples]
        """,
        expect=[1.0],
        left="prometheus_client",
    ),
    "statsd": Case(
        "statsd",
        """
        import statsd
        client = statsd.StatsClient("127.0.0.1", int(os.environ["PORT"]))
        def send(text): client.incr(text)
        """,
        server="udp",
    ),
    "statsd-from-the-environment": Case(
        "statsd",
        """
        os.environ.update(STATSD_HOST="127.0.0.1", STATSD_PORT=os.environ["PORT"])
        from statsd.defaults.env import statsd  # which opens its socket as it is imported
        def own(): return {"socket": os.fstat(statsd._sock.fileno()).st_ino}
        def send(text): statsd.incr(text)
        """,
        server="udp",
    ),
}

CRASH = """
async def crash(ctx):
    ctx.ready()
    probe.note("crashing")
    raise ValueError(probe.mark("crash"))
"""
ROLLBAR_HOOK = """
import sys
sys.excepthook = lambda *info: rollbar.report_exc_info(info)
"""
OWN_HOOK = """
import sys
sys.excepthook = lambda kind, *_: print("ended by", kind.__name__)
"""
# The hook for crashes is not among the integrations that Sentry enables for the libraries that it
# finds. Importing all of those libraries would take most of each run.
SENTRY_ALONE = SENTRY.replace("=1.0)", "=1.0, auto_enabling_integrations=False)")
CRASHES = {
    "sentry": Case("sentry_sdk", SENTRY_ALONE + CRASH, server="http"),
    "rollbar": Case("rollbar", ROLLBAR + ROLLBAR_HOOK + CRASH, server="http"),
    "bugsnag": Case("bugsnag", BUGSNAG + CRASH, server="http"),
    "bugsnag-after-a-hook": Case("bugsnag", OWN_HOOK + BUGSNAG + CRASH, server="http"),
}
