"""Streaming a file from the web or an object store, with a timeout only on stalls."""

import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any
from urllib.parse import quote, urlsplit

STALL_LIMIT_S = 60.0
_BLOCK_BYTES = 16 * 1024 * 1024  # of one request to an object store
_WRONG_KEYS = {
    "InvalidAccessKeyId": "AWS_ACCESS_KEY_ID is wrong",
    "SignatureDoesNotMatch": "AWS_SECRET_ACCESS_KEY is wrong",
    "InvalidToken": "AWS_SESSION_TOKEN is wrong",
    "ExpiredToken": "AWS_SESSION_TOKEN has expired",
}


def is_web(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def without_query(source: str) -> str:
    """Return `source` without a web URL's query, so that it ends in the file's name."""
    return re.split("[?#]", source)[0] if is_web(source) else source


def file_name(source: str) -> str:
    """Return the name of the file at a path or URL."""
    if "://" in source and not is_web(source):
        source = source.partition("::")[0]  # fsspec's chains, such as zip://inner.txt::outer.zip
    return PurePath(without_query(source)).name


def without_secrets(source: str) -> str:
    """Return `source` without a web URL's password and query, which may be a signature."""
    return re.sub(r"^(\w+://)[^/]*@", r"\1", without_query(source))


def s3_error_code(error: BaseException) -> str:
    """Return the code that an S3 server gave for an error of s3fs, or "" if there is none."""
    response = getattr(error.__cause__, "response", None)
    return str(response["Error"].get("Code", "")) if isinstance(response, dict) else ""


def explain_s3_error(error: BaseException) -> str:
    """Describe an error of s3fs, telling wrong keys from a policy that denies the request."""
    code = s3_error_code(error)
    if code in _WRONG_KEYS:
        return f"the server refuses the keys ({code}): {_WRONG_KEYS[code]}"
    if code == "AccessDenied":
        return "access is denied; the keys' policy does not allow this"
    if code == "403":  # the answer to HEAD has no body to say why
        return "access is denied; the keys are wrong, or their policy does not allow this"
    return str(error) or type(error).__name__


class Download(io.RawIOBase):
    """A remote file that cannot seek. Every failure is an `OSError` that gives the reason."""

    def __init__(self, url: str) -> None:
        self._release: Callable[[], object] = lambda: None
        self._explain = _explain_web_error if is_web(url) else explain_s3_error
        try:
            self._read, self._release = (_open_web if is_web(url) else _open_object)(url)
        except FileNotFoundError:
            raise
        except Exception as error:  # the libraries' errors share no base, and may hold the query
            raise OSError(self._explain(error)) from None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read(len(buffer))
        except Exception as error:
            raise OSError(self._explain(error)) from None
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if not self.closed:
            self._release()
        super().close()


_ReadAndRelease = tuple[Callable[[int], bytes], Callable[[], object]]


def _open_object(url: str) -> _ReadAndRelease:
    """Open a file in an object store, through fsspec."""
    import fsspec

    # Not fsspec.open, which would take [, ? and * in a name for a pattern.
    filesystem, path = fsspec.url_to_fs(url)
    file = filesystem.open(path, "rb", block_size=_BLOCK_BYTES)
    return file.read, file.close


def _open_web(url: str) -> _ReadAndRelease:
    """Send one GET. fsspec's own file asks for the size first, and hides the server's answer."""
    import aiohttp
    from fsspec.asyn import sync
    from fsspec.implementations.http import HTTPFileSystem

    # fsspec keeps the instance, so the files of one manifest share its connections.
    web = HTTPFileSystem(
        encoded=True, client_kwargs={"trust_env": True, "requote_redirect_url": False}
    )
    # A signature covers the escapes as they were written, so they are not normalised.
    parts = urlsplit(url)
    path, query = (_escaped(part) for part in (parts.path, parts.query))
    host = parts.netloc if parts.netloc.isascii() else parts.netloc.encode("idna").decode()
    target = web.encode_url(parts._replace(netloc=host, path=path, query=query).geturl())
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=STALL_LIMIT_S, sock_read=STALL_LIMIT_S)

    async def get() -> Any:
        session = await web.set_session()
        return await session.get(target, timeout=timeout, raise_for_status=True)

    response = sync(web.loop, get)
    return (
        partial(sync, web.loop, response.content.read),
        partial(web.loop.call_soon_threadsafe, response.release),
    )


def _escaped(part: str) -> str:
    """Escape what a URL may not hold, such as spaces, and leave its own escapes as they are."""
    return quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", part), safe="%/:?@!$&'()*+,;=[]")


def _explain_web_error(error: BaseException) -> str:
    """Describe an error of aiohttp in plain words, without the URL's secrets."""
    import aiohttp

    if isinstance(error, TimeoutError):
        return f"the download stalled: nothing arrived for {STALL_LIMIT_S:g} s"
    if isinstance(error, aiohttp.TooManyRedirects):
        return "the server redirects without end"
    if isinstance(error, aiohttp.ClientResponseError):
        who = "proxy" if isinstance(error, aiohttp.ClientHttpProxyError) else "server"
        return f"the {who} answered {error.status} {error.message}"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the download was cut short"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return f"cannot reach the proxy at {error.host}:{error.port}"
    reason = re.sub(r"https?://\S+", lambda url: without_secrets(url[0]), str(error))
    if isinstance(error, aiohttp.InvalidURL):
        return f"not a valid URL: {reason}"
    return reason or type(error).__name__
