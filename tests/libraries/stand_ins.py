"""Loopback servers that take what a library sends. `python stand_ins.py NAME` runs one.

Each writes a line to the file `received` for every message, with the marks that were in it.
`sentry` and `otlp` read their protocol, and leave notes instead.
"""

import gzip
import json
import re
import socketserver
import ssl
import struct
import sys
import uuid
from http.server import BaseHTTPRequestHandler

from probe import note

MARK = re.compile(rb"mark-([a-z]+)-(\d+)-end")


def record(message):
    with open("received", "ab") as file:
        file.write(b" ".join(match[0] for match in MARK.finditer(message)) + b"\n")


class Http(BaseHTTPRequestHandler):
    """Accepts anything. `Peer` in the answer tells one connection from another."""

    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.peer = uuid.uuid4().hex

    def take(self, body):
        record(body)

    def reply(self):
        return b"{}" if re.search("json|msgpack", self.headers.get("Content-Type", "")) else b""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.take(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        reply = self.reply()
        self.send_response_only(200)
        self.send_header("Peer", self.peer)
        self.send_header("Content-Length", len(reply))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = answer


class Sentry(Http):
    """Notes the exception of each event, and not what its breadcrumbs or variables repeat."""

    def take(self, body):
        for part in map(json.loads, body.splitlines()):
            if "exception" in part:
                note("error", text=part["exception"]["values"][-1]["value"])


class Otlp(Http):
    """Notes the names of each batch of spans."""

    def take(self, body):
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service

        for resource in service.ExportTraceServiceRequest.FromString(body).resource_spans:
            note("spans", names=[span.name for each in resource.scope_spans for span in each.spans])


class NewRelic(Http):
    """Accepts each agent that connects, over TLS with the certificate in the current directory."""

    def setup(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("cert.pem", "key.pem")
        self.request = context.wrap_socket(self.request, server_side=True)
        super().setup()

    def reply(self):
        value = {"redirect_host": "localhost", "agent_run_id": self.peer}
        return json.dumps({"return_value": value if "connect" in self.path else None}).encode()


class Udp(socketserver.BaseRequestHandler):
    def handle(self):
        record(self.request[0])


class Mongo(socketserver.StreamRequestHandler):
    """Says that it is a primary, and that every command has worked."""

    def handle(self):
        import bson

        reply = bson.encode({"ok": 1, "n": 1, "ismaster": True, "maxWireVersion": 21})
        while header := self.rfile.read(16):
            size, request, _, operation = struct.unpack("<4i", header)
            record(self.rfile.read(size - 16))
            is_legacy = operation == 2004
            body = (struct.pack("<iqii", 0, 0, 0, 1) if is_legacy else bytes(5)) + reply
            head = struct.pack("<4i", 16 + len(body), 0, request, 1 if is_legacy else operation)
            self.wfile.write(head + body)


class Amqp(socketserver.StreamRequestHandler):
    """Opens connections and channels, and takes what is published."""

    def handle(self):
        from pika import frame
        from pika.spec import Channel, Connection

        replies = {
            Connection.StartOk: Connection.Tune(frame_max=131072),
            Connection.Open: Connection.OpenOk(),
            Channel.Open: Channel.OpenOk(),
            Channel.Close: Channel.CloseOk(),
            Connection.Close: Connection.CloseOk(),
        }
        self.rfile.read(8)
        self.wfile.write(frame.Method(0, Connection.Start(server_properties={})).marshal())
        while header := self.rfile.read(7):
            _, got = frame.decode_frame(header + self.rfile.read(int.from_bytes(header[3:]) + 1))
            if isinstance(got, frame.Body):
                record(got.fragment)
            elif reply := replies.get(type(getattr(got, "method", None))):
                self.wfile.write(frame.Method(got.channel_number, reply).marshal())


def serve(server_class, handler):
    server = server_class(("127.0.0.1", 0), handler)
    note("listening", port=server.server_address[1])
    server.serve_forever()


def serve_zmq():
    import zmq

    socket = zmq.Context().socket(zmq.PULL)
    note("listening", port=socket.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        record(socket.recv())


def serve_grpc():
    from concurrent.futures import ThreadPoolExecutor

    import grpc

    take = grpc.unary_unary_rpc_method_handler(lambda request, _: record(request) or b"taken")
    handler = grpc.method_handlers_generic_handler("Sink", {"Take": take})
    one_id = b"\n\x011"  # a PublishResponse
    publish = grpc.unary_unary_rpc_method_handler(lambda request, _: record(request) or one_id)
    topics = grpc.method_handlers_generic_handler(
        "google.pubsub.v1.Publisher", {"Publish": publish}
    )
    server = grpc.server(ThreadPoolExecutor(2), [handler, topics])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    note("listening", port=port)
    server.wait_for_termination()


SERVERS = {
    "http": lambda: serve(socketserver.ThreadingTCPServer, Http),
    "sentry": lambda: serve(socketserver.ThreadingTCPServer, Sentry),
    "otlp": lambda: serve(socketserver.ThreadingTCPServer, Otlp),
    "newrelic": lambda: serve(socketserver.ThreadingTCPServer, NewRelic),
    "udp": lambda: serve(socketserver.UDPServer, Udp),
    "mongo": lambda: serve(socketserver.ThreadingTCPServer, Mongo),
    "amqp": lambda: serve(socketserver.ThreadingTCPServer, Amqp),
    "zmq": serve_zmq,
    "grpc": serve_grpc,
}

if __name__ == "__main__":
    SERVERS[sys.argv[1]]()
