"""A client for an OpenAI-compatible chat completions server."""

import os
from typing import Any
from urllib.parse import urlsplit

import openai

from saeml.experiments.multiple_choice.answer_parser import strip_reasoning
from saeml_schema.errors import SaedbError, format_error, option

_OPENAI_URL = "https://api.openai.com/"
_MAX_ERROR_CHARS = 300
_MIN_SECRET_CHARS = 8  # a shorter API key is a placeholder, and redacting it would corrupt labels
# The library adds others from OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS.
_PROTOCOL_HEADERS = {
    *("accept", "accept-encoding", "authorization", "connection", "content-length"),
    *("content-type", "host", "user-agent"),
}


class NoReplyError(Exception):
    """The server is healthy, but gave no complete reply to one prompt."""


class RefusalError(NoReplyError):
    """The model or a content filter refused one prompt, which says nothing about other prompts."""


class ChatClient:
    def __init__(
        self,
        url: str,
        model: str,
        *,
        key_variable: str | None,
        retries: int,
        timeout: float,
        new_tokens: int | None,
    ) -> None:
        self.host, self._model, self._new_tokens = _parse_host(url), model, new_tokens
        is_openai = url.startswith(_OPENAI_URL)
        if key_variable is None and is_openai:  # the default API key is sent only to its issuer
            key_variable = "OPENAI_API_KEY"
        self._key = os.environ.get(key_variable or "", "").strip()
        self._key_hint = f"the key in {key_variable}" if key_variable else option("key_variable")
        if not (self._key.isascii() and self._key.isprintable()):
            raise SaedbError(f"The API key in {key_variable} must be printable ASCII.")
        # OpenAI's reasoning models reject `max_tokens`, and some servers ignore its successor.
        self._limit_parameter = "max_completion_tokens" if is_openai else "max_tokens"
        key = self._key or "none"  # required by the library, and ignored by local servers
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key,
            default_headers={"Authorization": f"Bearer {key}"},
            max_retries=retries,
            timeout=timeout,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,  # a redirect would send the user's texts to another URL
                event_hooks={} if is_openai else {"request": [_drop_account_headers]},
            ),
        )

    def close(self) -> None:
        self._client.close()

    def request_reply(self, prompt: str) -> str:
        """Return the reply without its reasoning. Raise `NoReplyError` unless it is complete."""
        create: Any = self._client.chat.completions.create
        limit = {self._limit_parameter: self._new_tokens} if self._new_tokens else {}
        try:
            messages = [{"role": "user", "content": prompt}]
            return self._read_choice(
                create(model=self._model, messages=messages, **limit).choices[0]
            )
        except openai.APIError as error:
            if "max_tokens" in limit and error.param == "max_tokens":  # a gateway to such a model
                self._limit_parameter = "max_completion_tokens"
                return self.request_reply(prompt)
            raise self._translate_error(error) from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise SaedbError(
                f"{self.host} returned no chat completion. {option('url')} usually ends in /v1."
            ) from None

    def _read_choice(self, choice: Any) -> str:
        if choice.finish_reason == "length":
            raise NoReplyError(f"the reply was truncated. Raise {option('new_tokens')}.")
        if choice.message.refusal or choice.finish_reason == "content_filter":
            raise RefusalError("the model refused.")
        if isinstance(content := choice.message.content or "", list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        if not (text := self._sanitize(strip_reasoning(content))).strip():
            raise NoReplyError("the reply was empty.")
        return text

    def _translate_error(self, error: openai.APIError) -> NoReplyError | SaedbError:
        reason = self._sanitize(format_error(error))[:_MAX_ERROR_CHARS]
        explainer = option("explainer", self._model)
        if error.code == "content_filter":
            return RefusalError(reason)
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            advice = f"Check {self._key_hint}"
        elif error.code == "insufficient_quota":
            advice = "The account's quota is used up"
        elif isinstance(error, openai.RateLimitError):
            advice = (
                f"That is a rate limit: lower {option('concurrency')}, or raise {option('retries')}"
            )
        elif error.code == "model_not_found" or error.param == "model":
            advice = f"The server does not have the model of {explainer}"
        elif isinstance(error, openai.NotFoundError):
            advice = f"Check that the server has {explainer}, and {option('url')}"
        elif error.param == self._limit_parameter:
            advice = f"Change {option('new_tokens')}"
        elif isinstance(error, openai.BadRequestError):  # such as a context overflow
            return NoReplyError(reason)
        else:
            advice = f"Check {option('url')}"
        return SaedbError(
            f"The request to {self.host} failed: {reason}\n"
            f"{advice}. Completed labels are saved, and repeating the call resumes the run."
        )

    def _sanitize(self, text: str) -> str:
        """Redact the API key, which a server may echo, and remove NULs and lone surrogates."""
        text = text.replace(self._key, "[key]") if len(self._key) >= _MIN_SECRET_CHARS else text
        return text.replace("\0", "").encode(errors="replace").decode()


def _drop_account_headers(request: Any) -> None:
    for name in set(request.headers) - _PROTOCOL_HEADERS:
        del request.headers[name]


def _parse_host(url: str) -> str:
    """Return the host and port. The rest of a URL may hold credentials, so it is never printed."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.netloc.rpartition("@")[2]
    except ValueError:
        pass
    raise SaedbError(f"{option('url')} must be an HTTP(S) URL such as http://127.0.0.1:8000/v1.")
