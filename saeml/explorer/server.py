"""The explorer's HTTP server: its routes, its request authorization and its background thread."""

import asyncio
import atexit
import html
import json
import os
import secrets
import socket
import threading
import time
import webbrowser
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import (
    FileResponse,
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    Response,
)
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from saeml.api.sandbox import SandboxedStore
from saeml.explorer.edits import EditReply, apply_edit
from saeml.explorer.findings_set import save_findings_set
from saeml.explorer.panels import PANELS
from saeml.explorer.panels.request_context import RequestContext, render_error, render_template
from saeml.explorer.worker_main import PanelRequest, PanelResponse
from saeml.explorer.worker_pool import Job, QueryLimits, WorkerPool
from saeml_schema.errors import SaedbError, option, use_cli_option_style

_PAGES = ("home", "features", "feature", "set", "sentence", "compare", "segments", "sql", "try")
_ALLOWED_HOSTS = ("127.0.0.1", "localhost")  # on any port, since an SSH tunnel may remap it
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",  # the URL contains the token
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# By route: the function that applies a request's body, and the body's maximum size in bytes.
_EDITS = {"edit": (apply_edit, 20_000), "save_set": (save_findings_set, 10_000_000)}


class ExplorerApp:
    """The ASGI application. User SQL runs only in worker processes, never in the server."""

    def __init__(
        self, store_path: str, token: str, read_only: bool, limits: QueryLimits, directory: Path
    ) -> None:
        self.is_stopping = False
        self._token, self._download_directory = token, directory / "downloads"
        self._download_directory.mkdir()
        self._store, self._store_lock = SandboxedStore(store_path), threading.Lock()
        self._is_editable = not read_only and os.access(store_path, os.W_OK)  # false for a URL
        create_pool = partial(WorkerPool, store_path, directory, limits)
        self._pool = create_pool(min_workers=2, max_workers=6)
        self._model_pool = create_pool(min_workers=0, max_workers=1, exclude_initial_rss=True)
        routes = [
            Route("/status", self._handle_status),
            *(
                Route(f"/{name}", partial(self._handle_edit, *entry), methods=["POST"])
                for name, entry in _EDITS.items()
            ),
            Route("/panel/{name}", self._handle_panel),
            Route("/download/{name:uuid}", self._handle_download),
            Route("/style", self._handle_style),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
            Route("/", self._handle_page),
            Route("/{name}", self._handle_page),
        ]
        self._app = Starlette(routes=[Mount(f"/{token}", routes=routes)], lifespan=self._run_pools)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        reason = scope["type"] == "http" and self._find_rejection_reason(Request(scope))
        handler = PlainTextResponse(reason, 403) if reason else self._app
        with use_cli_option_style():
            await handler(scope, receive, send_with_headers)

    def _find_rejection_reason(self, request: Request) -> str | None:
        host = request.headers.get("host", "")
        # Prevents DNS rebinding, where a site resolves its own name to 127.0.0.1.
        if host.partition(":")[0] not in _ALLOWED_HOSTS:
            return "The Host header must be 127.0.0.1 or localhost. Use an SSH tunnel."
        token = request.scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return "Invalid token. Open the URL that saedb explore printed at its latest start."
        origin = request.headers.get("origin")
        if request.method not in ("GET", "HEAD") and origin != f"http://{host}":
            return "Cross-origin write: only the explorer's own pages may edit the store."
        return None

    @asynccontextmanager
    async def _run_pools(self, _: Starlette) -> AsyncIterator[None]:
        self._pool.start_min_workers()
        yield
        await self._pool.close()
        await self._model_pool.close()

    def _create_context(self, request: Request) -> RequestContext:
        with self._store_lock:
            arguments = request.query_params, self._is_editable, self._download_directory
            return self._store.read_latest_commit(partial(RequestContext, self._store, *arguments))

    def _handle_page(self, request: Request) -> Response:
        name = request.path_params.get("name", "home")
        try:
            context = self._create_context(request)
        except SaedbError as error:
            return PlainTextResponse(error.format_message(), 503)
        try:
            if name not in _PAGES:
                raise SaedbError(f"There is no such page: {name!r}.")
            return HTMLResponse(context.render_page(name if context.contents.saes else "empty"))
        except SaedbError as error:
            page = context.render_page("not_found", message=error.format_message())
            return HTMLResponse(page, 404)

    def _handle_style(self, _: Request) -> Response:
        return Response(render_template("explorer.css"), media_type="text/css")

    def _handle_status(self, request: Request) -> Response:
        try:
            context = self._create_context(request)
        except SaedbError as error:
            return JSONResponse({"error": error.format_message()})
        return JSONResponse(
            {"commit": context.contents.commit, "size_summary": context.size_summary}
        )

    async def _handle_panel(self, request: Request) -> ASGIApp:
        if (name := request.path_params["name"]) not in PANELS:
            return PlainTextResponse(f"Unknown panel {name!r}.", 404)
        params = dict(request.query_params)
        panel_request = PanelRequest(name, params, self._is_editable, self._download_directory)
        return partial(self._stream_panel, panel_request)

    async def _stream_panel(
        self, request: PanelRequest, _: Scope, receive: Receive, send: Send
    ) -> None:
        """Stream NDJSON: zero or more `progress` messages, and then one with `html` and `commit`.

        On a disconnect, `StreamingResponse` would cancel the job without its grace period.
        """

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def send_line(**fields: int | str | None) -> None:
            line = json.dumps(fields).encode() + b"\n"
            await send({"type": "http.response.body", "body": line, "more_body": True})

        headers = [(b"content-type", b"application/x-ndjson")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        disconnect_task = asyncio.create_task(wait_for_disconnect())
        job = Job(
            request,
            is_cancelled=lambda: disconnect_task.done() or self.is_stopping,
            on_progress=lambda percent: send_line(progress=percent),
        )
        try:
            response = await (self._model_pool if request.uses_model else self._pool).run_job(job)
        except SaedbError as error:
            response = PanelResponse(render_error(error))
        finally:
            disconnect_task.cancel()
        if response is not None:
            await send_line(html=response.html, commit=response.commit)
        await send({"type": "http.response.body"})

    def _handle_download(self, request: Request) -> Response:
        if not (path := self._download_directory / str(request.path_params["name"])).exists():
            return PlainTextResponse("This download link is single-use and has expired.", 404)
        cleanup = BackgroundTask(path.unlink, missing_ok=True)
        return FileResponse(path, filename="saedb.csv", background=cleanup)

    async def _handle_edit(
        self, apply: Callable[[bytes, Path], EditReply], max_bytes: int, request: Request
    ) -> Response:
        if not self._is_editable:
            return PlainTextResponse("This store is read-only.", 403)
        if not 0 < (length := int(request.headers.get("content-length", 0))) <= max_bytes:
            message = f"An edit must be 1 to {max_bytes:,} bytes, but is {length:,}."
            return JSONResponse({"error": message})
        root = Path(self._store.path)
        return JSONResponse(await run_in_threadpool(apply, await request.body(), root))


class Explorer:
    """A running server, which a `with` block stops. `address` is its URL, with the access token."""

    def __init__(self, store_path: str, port: int, read_only: bool, limits: QueryLimits) -> None:
        for option_name, limit in zip(("time_limit", "memory_limit"), limits, strict=True):
            if not limit > 0:
                raise SaedbError(f"{option(option_name)} must be greater than 0, but is {limit:g}.")
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise SaedbError(
                f"Cannot listen on port {port}: {error}. Choose another with {option('port')}."
            ) from None
        self.port: int = self._listener.getsockname()[1]
        # The token is in the path: cookies are not isolated by port, and would leak to other users.
        token = secrets.token_urlsafe(18)
        self.address = f"http://127.0.0.1:{self.port}/{token}/"
        self._directory = TemporaryDirectory(prefix="saedb-explorer-", ignore_cleanup_errors=True)
        self._app = ExplorerApp(store_path, token, read_only, limits, Path(self._directory.name))
        config = uvicorn.Config(
            self._app,
            loop="asyncio",
            ws="none",
            lifespan="on",
            log_config=None,
            proxy_headers=False,
            server_header=False,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([self._listener],), name="saedb explorer", daemon=True
        )
        self._thread.start()
        atexit.register(self.stop)

    def open_browser(self) -> None:
        """Open `address` via a private redirect file, since a command line would leak the token."""
        path = Path(self._directory.name, "open.html")
        path.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(self.address)}">')
        # In a thread, because a text-mode browser blocks until it exits.
        threading.Thread(target=webbrowser.open, args=(path.as_uri(),), daemon=True).start()

    def wait(self) -> None:
        """Block until the server has stopped."""
        # Polls, because after Ctrl+C interrupts `join`, the next `join` returns prematurely.
        while self._thread.is_alive():
            time.sleep(0.2)

    def stop(self) -> None:
        """Shut down the server and cancel its queries."""
        atexit.unregister(self.stop)
        self._app.is_stopping = self._server.should_exit = True
        self._thread.join()
        self._listener.close()
        self._directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<saeml explorer at {self.address}>"
