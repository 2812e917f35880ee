"""Uvicorn's HTTP protocol, with limits on what it buffers before the application sees a request."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from plywise.tools.serving.request_codec import encode_json

MAX_HEADER_BYTES = 2**16
"""Applies separately to the request line with its headers, to a chunk header and to trailers."""
MAX_PIPELINED_REQUESTS = 128
LINGER_SECONDS = 5
"""The delay before closing. Closing with unread input sends a reset, which loses the response."""


class BoundedProtocol(HttpToolsProtocol):
    _header_bytes = 0
    _is_rejected = False

    def data_received(self, data: bytes | memoryview) -> None:
        while data and not self._is_rejected:
            size = min(len(data), MAX_HEADER_BYTES - self._header_bytes)
            # The parser's callbacks reset the count if this slice is not all headers.
            self._header_bytes += size
            super().data_received(data[:size])
            data = data[size:]
            if self.transport.is_closing():
                return
            if len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self._reject_connection()
            elif self._header_bytes == MAX_HEADER_BYTES:
                self._reject_headers()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def _reject_connection(self) -> None:
        """Closes the connection after the pending response, to preserve response order."""
        self._is_rejected = True
        self.pipeline.clear()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_rejected:
            self.transport.close()

    def _reject_headers(self) -> None:
        """Closes the connection, after a 431 response unless an earlier response is pending."""
        cycle = self.cycle
        is_pending = cycle is not None and not cycle.response_complete
        if self.pipeline or (is_pending and (cycle.response_started or not cycle.more_body)):
            return self._reject_connection()
        self._is_rejected = True
        if is_pending:
            cycle.disconnected = True
            cycle.message_event.set()
        detail = f"the request line and headers, or the trailers, exceed {MAX_HEADER_BYTES:,} bytes"
        body = encode_json({"detail": detail})
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
            b"connection: close\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
        )
        self.loop.call_later(LINGER_SECONDS, self.transport.close)
