"""The registry of panels. A panel is a function that calls the API and renders HTML."""

from collections.abc import Callable

from saeml.explorer.panels.request_context import RequestContext

PanelRenderer = Callable[[RequestContext], str]
PANELS: dict[str, PanelRenderer] = {}  # by the NAME in /panel/NAME


def register_panel(function: PanelRenderer) -> PanelRenderer:
    """Serve the function `render_NAME` at /panel/NAME."""
    PANELS[function.__name__.removeprefix("render_")] = function
    return function
