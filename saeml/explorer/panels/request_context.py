"""Per-request state: URL parameters, API calls with their code snippets, and template rendering."""

import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypedDict, overload
from urllib.parse import urlencode

from jinja2 import Environment

from saeml.api.sandbox import SandboxedStore
from saeml_query.arguments import check_choice, check_features, parse_integer
from saeml_query.render.result import Result
from saeml_query.render.tables import format_shell_command
from saeml_query.render.token_heatmap import (
    HeatmapLine,
    HeatmapPanel,
    detect_direction,
    get_template_environment,
)
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError, format_count
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import DEFAULT_SEGMENT, SPECIAL_SEGMENT

_TOP_LEVEL_COMMANDS = ("analyze", "info", "sets", "sql")  # the others follow `saedb query`
# Positional in Python, but flags in the CLI.
_FLAG_PARAMS = ("left", "right", "on", "segment", "target")
_SCOPE_PARAMS = ("sae", "where")  # passed to every panel
# Error messages name these form controls instead of the corresponding options.
OPTION_LABELS = {
    "where": "the filter",
    "sae": "the SAE",
    **dict.fromkeys(("left", "left_sae", "left_segment"), "“Left”"),
    **dict.fromkeys(("right", "right_sae", "right_segment"), "“Right”"),
    "target_type": "“Treat as”",
    "covariate": "“Allow for”",
    "cluster": "“Cluster by”",
    "on": "“Pair on”",
    "pool": "the pooling",
    "by": "the grouping column",
    "target": "the target",
    "segment": "the segment",
    "only": "the set",
    "feature": "the feature",
    "text": "the text",
    "label": "the search",
    "time_limit": "time limit",
    "memory_limit": "memory limit",
    "regex": "the slashes",
    "regex=True": "the pattern between /slashes/",
}

P = ParamSpec("P")
Row = dict[str, Any]


class Snippet(NamedTuple):
    """An API call as a shell command and as a line of Python."""

    command: str
    python: str
    pool: str | None  # the pooling method, if the call has one


def build_snippet(method: Callable[..., object], path: str, kwargs: Mapping[str, Any]) -> Snippet:
    """Format a call of `method`, omitting arguments that equal their defaults."""
    name, parameters = method.__name__, inspect.signature(method).parameters
    pool = kwargs.get("pool", parameters["pool"].default) if "pool" in parameters else None
    kwargs = {key: value for key, value in kwargs.items() if value != parameters[key].default}
    arguments, flags = [], []
    for key, value in kwargs.items():
        values = [str(item) for item in (value if isinstance(value, list) else [value])]
        flag = f"--{key.replace('_', '-')}"
        if parameters[key].kind is not inspect.Parameter.KEYWORD_ONLY and key not in _FLAG_PARAMS:
            arguments += values
        else:
            flags += [flag] if value is True else [word for item in values for word in (flag, item)]
    needs_separator = any(argument.startswith("-") for argument in arguments)
    words = [*flags, "--", *arguments] if needs_separator else [*arguments, *flags]
    command = [name] if name in _TOP_LEVEL_COMMANDS else ["query", name]
    keywords = ", ".join(f"{key}={value!r}" for key, value in kwargs.items())
    shell_command = format_shell_command(["saedb", *command, path, *words])
    return Snippet(shell_command, f"saeml.open({path!r}).{name}({keywords})", pool)


class Scope(TypedDict):
    """The selected SAE and filter, as a query's keyword arguments."""

    sae: str
    where: str | None


@cache
def _get_environment() -> Environment:
    environment = get_template_environment(Path(__file__).parents[1] / "templates")
    environment.globals.update(
        quote_literal=quote_literal,
        encode_query=_encode_query,
        split_joined_suffix=_split_joined_suffix,
        detect_direction=detect_direction,
        remove_shading=_remove_shading,
    )
    return environment


def _split_joined_suffix(text: str) -> tuple[str, str]:
    """Split off a trailing word in a script with contextual shaping, such as Arabic or Hindi."""
    last_word = re.search("[\u0600-\u0dff]{1,24}\\Z", text)  # the blocks from Arabic to Sinhala
    return (text[: last_word.start()], last_word[0]) if last_word else (text, "")


def _remove_shading(line: HeatmapLine) -> HeatmapLine:
    return line._replace(runs=[run._replace(value=0) for run in line.runs])


def get_heatmap_panels(result: Result) -> list[HeatmapPanel]:
    assert result.heatmap
    return result.heatmap.panels


def _encode_query(**params: object) -> str:
    """Return a URL query string. None is encoded as an empty value."""
    return urlencode({key: "" if value is None else value for key, value in params.items()})


def render_template(template: str, /, **variables: object) -> str:
    return _get_environment().get_template(template).render(**variables)


def render_error(error: SaedbError, is_empty_result: bool = False) -> str:
    message = error.format_message(OPTION_LABELS)
    return render_template("error.html", message=message, is_empty_result=is_empty_result)


@dataclass
class RequestContext:
    store: SandboxedStore
    params: Mapping[str, str]  # the URL's query parameters; blank ones are dropped
    is_editable: bool
    download_directory: Path

    def __post_init__(self) -> None:
        self.params = {key: value for key, value in self.params.items() if value.strip()}
        self.contents = self.store.contents()
        self.where = self.params.get("where")
        self.snippets: list[Snippet] = []

    @property
    def sae(self) -> Sae:
        saes = {sae.name: sae for sae in self.contents.saes}
        return saes[check_choice("SAE", self.params.get("sae", next(iter(saes), "")), list(saes))]

    @property
    def feature(self) -> int:
        check_features(self.sae, [feature := self.parse_int("feature", 0)])
        return feature

    @property
    def scope(self) -> Scope:
        return {"sae": self.sae.name, "where": self.where}

    @property
    def size_summary(self) -> str:
        sentences = format_count(self.contents.n_sentences, "sentence")
        return f"{sentences} · {format_count(self.contents.n_activations, 'activation')}"

    @property
    def named_segments(self) -> list[str]:
        builtin_segments = DEFAULT_SEGMENT, SPECIAL_SEGMENT
        return [name for name in self.contents.segments if name not in builtin_segments]

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.store.path, Path)

    @property
    def can_run_model(self) -> bool:
        return bool(self.sae.model_weights and importlib.util.find_spec("sae_lens"))

    def get_choice(self, name: str, default: str) -> Any:
        """Return the parameter `name` as `Any`, for a `Literal` option that the API validates."""
        return self.params.get(name, default)

    @overload
    def parse_int(self, name: str, default: int) -> int: ...
    @overload
    def parse_int(self, name: str) -> int | None: ...
    def parse_int(self, name: str, default: int | None = None) -> int | None:
        return parse_integer(name, self.params[name]) if name in self.params else default

    def parse_condition(self, name: str = "where") -> str:
        """Validate the parameter `name` as one SQL condition, and return it in parentheses."""
        if not (text := self.params.get(name)):
            return "true"
        self.store.check_condition(name, text)
        return f"({text}\n)" if "--" in text else f"({text})"  # the newline ends a SQL comment

    def call(self, method: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
        """Call a method of `store` with keyword arguments, and record the panel's code snippet."""
        assert not args
        self.snippets.append(build_snippet(method, str(self.store.path), kwargs))
        return method(*args, **kwargs)

    def attach_labels(self, rows: list[Row]) -> list[Row]:
        """Add the key `label` to rows that name a `feature` of the selected SAE."""
        indices = sorted({row["feature"] for row in rows})
        features = self.store.features(feature=indices, sae=self.sae.name)
        labels = {row["feature"]: row.get("label") for row in features}
        return [row | {"label": labels[row["feature"]]} for row in rows]

    def build_url(self, page: str, /, **params: object) -> str:
        """Return the relative URL of `page`. The browser adds the SAE and the filter if omitted."""
        query = urlencode({key: value for key, value in params.items() if value is not None})
        path = "./" if page == "home" else page
        return f"{path}?{query}" if query else path

    def build_panel_url(self, panel: str, /, *inherited: str, **params: object) -> str:
        """Return the URL of `panel`, with the page parameters that `inherited` names."""
        # A panel reloads only if its URL changes.
        params = {key: self.params.get(key) for key in (*_SCOPE_PARAMS, *inherited)} | params
        return self.build_url(f"panel/{panel}", **params)

    def render_page(self, page: str, **variables: object) -> str:
        return render_template(f"pages/{page}.html", context=self, page=page, **variables)

    def render_panel(self, panel: str, /, **variables: object) -> str:
        return render_template(f"panels/{panel}.html", context=self, **variables)
