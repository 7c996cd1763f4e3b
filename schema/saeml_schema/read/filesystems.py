"""Opens the fsspec file system of a URL, configured for reading stores."""

from typing import IO, TYPE_CHECKING, Any

from fsspec import AbstractFileSystem
from fsspec.core import split_protocol, url_to_fs

from saeml_schema.errors import SaedbError, format_error, require_extra

if TYPE_CHECKING:
    from huggingface_hub import HfUri


def open_filesystem(url: str) -> tuple[AbstractFileSystem, str]:
    """Return the file system of `url`, and the path within it."""
    try:
        match split_protocol(url)[0]:
            case "http" | "https":
                return _open_http(url)
            case "hf":
                return _open_hub(url)
            case "s3" | "s3a":
                return _open_s3(url)
            case _:
                filesystem, path = url_to_fs(url, skip_instance_cache=True)
                return filesystem, path
    except (ImportError, ValueError) as error:
        raise SaedbError(f"Could not open {url}: {format_error(error)}") from None


def is_http(filesystem: AbstractFileSystem) -> bool:
    return "http" in filesystem.protocol


def open_stream(filesystem: AbstractFileSystem, path: str, **options: object) -> IO[bytes]:
    """Open `path` for sequential reading. Over HTTP, this is one GET request with `options`."""
    if is_http(filesystem):  # a non-zero `size`, which a stream ignores, saves a HEAD request
        options |= {"block_size": 0, "size": 1}
    stream: IO[bytes] = filesystem.open(path, "rb", **options)
    return stream


def parse_hub_url(url: str) -> "HfUri":
    require_extra("remote", "huggingface_hub")
    from huggingface_hub import constants, parse_hf_uri

    if constants.HF_HUB_OFFLINE:
        raise SaedbError(f"Could not open {url}: HF_HUB_OFFLINE is set.")
    try:
        return parse_hf_uri(url.rstrip("/"))
    except ValueError as error:
        raise SaedbError(f"Could not open {url}: {format_error(error)}") from None


def _open_http(url: str, **client_options: object) -> tuple[AbstractFileSystem, str]:
    from aiohttp import ClientTimeout

    client_options |= {
        # Only a stalled download times out.
        "timeout": ClientTimeout(total=None, sock_connect=30, sock_read=120),
        "trust_env": True,  # enables the proxy environment variables
        "requote_redirect_url": False,  # requoting would invalidate a signed URL
        # A server that compresses its replies applies `Range` to the compressed bytes.
        "headers": {"Accept-Encoding": "identity"},
    }
    filesystem, path = url_to_fs(url, skip_instance_cache=True, client_kwargs=client_options)
    return filesystem, path


def _open_hub(url: str) -> tuple[AbstractFileSystem, str]:
    """Use the Hub's download URLs. `HfFileSystem` would spend an API request on each directory."""
    uri = parse_hub_url(url)
    from aiohttp import ClientRequest
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers
    from yarl import URL

    if uri.is_bucket:
        http_url = f"{constants.ENDPOINT}/buckets/{uri.id}/resolve/{uri.path_in_repo}"
    else:
        http_url = hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)
    origin, headers = URL(http_url).origin(), build_hf_headers()

    class HubRequest(ClientRequest):
        """Sends the token only to the Hub. As a session header, it would conflict with .netrc."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            if self.url.origin() == origin:
                self.headers.update(headers)

    return _open_http(http_url, request_class=HubRequest)


def _open_s3(url: str) -> tuple[AbstractFileSystem, str]:
    """Sign requests with the user's credentials. Without any, send them unsigned."""
    require_extra("remote", "s3fs")
    from botocore.exceptions import BotoCoreError, NoCredentialsError

    filesystem, path = url_to_fs(url, skip_instance_cache=True)
    try:
        filesystem.sign(f"{path}/key")  # sends no request to S3
    except NoCredentialsError:
        filesystem, path = url_to_fs(url, skip_instance_cache=True, anon=True)
    except BotoCoreError as error:
        raise SaedbError(f"Could not open {url}: {format_error(error)}") from None
    return filesystem, path
