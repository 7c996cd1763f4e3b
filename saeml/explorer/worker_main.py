"""The main function of an explorer worker process.

The server sends the store's path, to which the worker replies "ready", and then `PanelRequest`s.
The worker answers each with any number of progress percentages (int), and then a `PanelResponse`.
"""

import json
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from saeml.api.sandbox import SandboxedStore
from saeml.explorer.panels import PANELS
from saeml.explorer.panels.request_context import (
    OPTION_LABELS,
    RequestContext,
    render_error,
    render_template,
)
from saeml_query.arguments import NoMatchError
from saeml_schema.errors import SaedbError, collect_warnings, format_error, use_cli_option_style
from saeml_schema.worker_process import Channel

_MAX_RESPONSE_MIB = 64  # of a panel's HTML, once encoded as JSON


class PanelRequest(NamedTuple):
    panel: str  # a key of `PANELS`
    params: dict[str, str]
    is_editable: bool
    download_directory: Path

    @property
    def uses_model(self) -> bool:
        return "text" in self.params

    @property
    def may_load_model(self) -> bool:
        """Whether the memory limit is waived, for a model load. User SQL is always limited."""
        return self.uses_model and self.panel == "heatmap" and "where" not in self.params


class PanelResponse(NamedTuple):
    html: str
    commit: int | None = None  # that all of the panel was computed from, if the store was opened


def serve_panels(server: Channel) -> None:
    import saeml_query.measures.top  # noqa: F401  (preloads most of what any query imports)
    from saeml_schema.progress import set_progress_callback

    set_progress_callback(server.send)
    open_store = cache(partial(SandboxedStore, server.receive()))
    server.send("ready")
    while True:
        response = render_response(open_store, server.receive())
        if len(json.dumps(response.html)) > _MAX_RESPONSE_MIB * 2**20:
            message = f"The panel's response exceeds {_MAX_RESPONSE_MIB} MiB. Select less data."
            response = response._replace(html=render_error(SaedbError(message)))
        server.send(response)


def render_response(
    open_store: Callable[[], SandboxedStore], request: PanelRequest
) -> PanelResponse:
    """Render the panel, or its error, from the store's latest commit."""
    store = None
    with use_cli_option_style(OPTION_LABELS):
        try:
            store = open_store()
            html = store.read_latest_commit(partial(_render_panel, store, request))
        except SaedbError as error:
            html = render_error(error, is_empty_result=isinstance(error, NoMatchError))
        except Exception as error:
            traceback.print_exc()
            summary = f"{type(error).__name__}: {format_error(error)}"
            html = render_error(SaedbError(f"{summary}. See the terminal for the traceback."))
    return PanelResponse(html, store.snapshot.manifest.commit if store else None)


def _render_panel(store: SandboxedStore, request: PanelRequest) -> str:
    """Render the panel, with its queries' warnings and code snippets."""
    warnings: list[str] = []
    with collect_warnings(warnings):
        context = RequestContext(
            store, request.params, request.is_editable, request.download_directory
        )
        body = PANELS[request.panel](context)
    return render_template("panel.html", body=body, warnings=warnings, snippets=context.snippets)
