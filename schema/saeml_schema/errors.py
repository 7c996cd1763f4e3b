"""The exceptions and the warning that saedb raises, and formatters for their messages.

An option is `--text-column` in the CLI and `text_column=` in Python. The code that raises does not
know which interface called it, and may run in another thread or process. So `option` embeds both
variants in the message, and `resolve_options` selects one when the message is displayed.
"""

import importlib.util
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

# The delimiters are Unicode noncharacters, which are reserved for internal use.
_VARIANTS_PATTERN = re.compile("\ufdd0([^\ufdd1]*)\ufdd1([^\ufdd2]*)\ufdd2")
_is_cli = ContextVar("is_cli", default=False)
_default_labels = ContextVar[Mapping[str, str] | None]("default_labels", default=None)


def cli_or_python(cli_text: str, python_text: str) -> str:
    """Return a message fragment that has one variant for the CLI and one for Python."""
    return f"\ufdd0{cli_text}\ufdd1{python_text}\ufdd2"


def option(name: str, value: object = None) -> str:
    """Format an option for a message: `option("dtype", "float32")`, or `option("force", True)`."""
    flag = name.replace("_", "-")
    if value is None:
        return cli_or_python(f"--{flag}", f"{name}=")
    if isinstance(value, bool):
        return cli_or_python(f"--{flag}" if value else f"--no-{flag}", f"{name}={value}")
    return cli_or_python(f"--{flag} {value}", f"{name}={value!r}")


def resolve_options(message: str, labels: Mapping[str, str] | None = None) -> str:
    """Render the options in `message` as CLI flags or as keywords, for the current interface.

    `labels` overrides the text of options, by name ("regex") or by name and value ("regex=True").
    It lists all the options of its interface, so a later sentence that names another is omitted.
    """
    labels = labels or _default_labels.get()

    def get_label(keyword: str) -> str | None:
        return labels.get(keyword) or labels.get(keyword.partition("=")[0]) if labels else None

    def is_applicable(sentence: str) -> bool:
        variants = _VARIANTS_PATTERN.findall(sentence)
        return all(get_label(keyword) for flag, keyword in variants if flag.startswith("--"))

    def format_match(match: re.Match[str]) -> str:
        flag, keyword = match.groups()
        if not (label := get_label(keyword)):
            return flag if _is_cli.get() else keyword
        text = " ".join([label, *flag.split(" ", 1)[1:]])  # with the option's value
        is_sentence_start = f". {message[: match.start()]}".endswith(". ")
        return text[0].upper() + text[1:] if is_sentence_start else text

    if labels:
        first_sentence, *sentences = re.split(r"(?<=\.)(?= )", message)
        message = "".join([first_sentence, *filter(is_applicable, sentences)])
    return _VARIANTS_PATTERN.sub(format_match, message)


@contextmanager
def use_cli_option_style(labels: Mapping[str, str] | None = None) -> Iterator[None]:
    """Render options as CLI flags. `labels` is the default for `resolve_options`."""
    cli_token, labels_token = _is_cli.set(True), _default_labels.set(labels)
    try:
        yield
    finally:
        _is_cli.reset(cli_token)
        _default_labels.reset(labels_token)


class SaedbError(Exception):
    """An error that the user can fix. The message names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(resolve_options(message))
        self._message = message

    def format_message(self, labels: Mapping[str, str] | None = None) -> str:
        """Render the message for the current interface, which may not be the raising thread's."""
        return resolve_options(self._message, labels)

    def add_hint(self, hint: str) -> "SaedbError":
        """Return a copy whose message ends in `hint`."""
        return type(self)(self._message + hint)

    def __reduce__(self) -> tuple[type["SaedbError"], tuple[str]]:
        return type(self), (self._message,)


class DamagedStoreError(SaedbError):
    """A store file is missing, corrupt, or inconsistent with the manifest."""


class SaedbWarning(UserWarning):
    """A caveat about a result, such as excluded sentence pairs."""


def warn(message: str) -> None:
    warnings.warn(resolve_options(message), SaedbWarning, stacklevel=2)


@contextmanager
def collect_warnings(messages: list[str]) -> Iterator[None]:
    """Suppress all warnings, and on exit append the text of each `SaedbWarning` to `messages`."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", SaedbWarning)
        try:
            yield
        finally:
            messages += [str(entry.message) for entry in records if entry.category is SaedbWarning]


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_list(values: Iterable[object], max_items: int = 20) -> str:
    names = [str(value) for value in values]
    suffix = f" and {len(names) - max_items:,} more" if len(names) > max_items else ""
    return (", ".join(names[:max_items]) or "none") + suffix


def make_unknown_error(noun: str, name: object, available: Iterable[object]) -> SaedbError:
    return SaedbError(f"Unknown {noun} {name!r}. Available: {format_list(available)}.")


def format_error(error: BaseException) -> str:
    """Return the first line of the exception's message, or its type name if that is empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise SaedbError(
                f"The required module {module} is not installed. Reinstall saedb with the "
                f"'{extra}' extra. In its source directory, run: pip install '.[{extra}]'"
            )
