"""Fetching large files over a connection that may drop, from servers that may be busy."""

import hashlib
import importlib.metadata
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import requests
import urllib3

from mcua_jax.errors import UserError
from mcua_jax.progress import bar, log

WAITS = (1, 2, 4, 8, 15, 30)  # seconds, after each failure in a row that brought no new bytes
TIMEOUT = 60
_LONGEST_WAIT = 300
_RETRY_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)


def fetch(url: str, checksum: str, file: Path) -> None:
    """Makes `file` hold the bytes whose checksum is `algorithm:digest`. The caller keeps other processes out.

    Until they are verified the bytes are in `FILE.part`, from which a later call continues.
    """
    if file.exists() and _matches(file, checksum):
        return
    part = file.with_name(f"{file.name}.part")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        for may_repeat in (True, False):
            part.touch()
            resumed = _retrying(lambda: _receive(url, part), lambda: part.stat().st_size)
            if _matches(part, checksum):
                part.replace(file)
                return
            part.unlink()
            if not (resumed and may_repeat):
                break
            log.warning(f"The part of {file.name} from before was damaged. Starting again.")
    except _NETWORK_ERRORS as error:
        remedy = "Run it again to resume, or download" if _is_transient(error) else "Download"
        raise UserError(
            f"Could not fetch {url}: {_reason(error)}.\n{remedy} it another way and save it as {file}."
        ) from error
    except OSError as error:
        raise UserError(
            f"Could not write {part}: {error.strerror}.\nMake room and run it again to resume, or set MCUA_CACHE."
        ) from error
    raise UserError(f"{url} does not match its checksum, {checksum}.\nTry again later, or pass a copy as --data.")


def fetch_json(url: str) -> Any:
    def attempt() -> Any:
        with _get(url) as response:
            response.raise_for_status()
            return response.json()

    try:
        return _retrying(attempt)
    except _NETWORK_ERRORS as error:
        raise UserError(
            f"Could not fetch {url}: {_reason(error)}.\nTry again later, or pass an unpacked copy as --data."
        ) from error


def unpack(file: Path, target: Path, members: tuple[str, ...] | None = None) -> None:
    """A zip or tar archive becomes the folder `target`, and any other `.gz` the file `target`."""
    import pooch

    if file.name.endswith((".zip", ".tar.gz")):
        processor = (pooch.Unzip if file.suffix == ".zip" else pooch.Untar)(members, str(target))
    else:
        processor = pooch.Decompress(name=str(target))
    try:
        processor(str(file), "download", None)
    except OSError as error:
        raise UserError(
            f"Could not unpack {file}: {error.strerror or error}.\nMake room and run it again. The download is kept."
        ) from error


def _get(url: str, start: int = 0) -> requests.Response:
    # Zenodo has blocked the libraries' own User-Agents. Ranges count stored bytes, so those must come uncompressed.
    headers = {"User-Agent": _user_agent(), "Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    return requests.get(url, headers=headers, stream=True, timeout=TIMEOUT)


def _user_agent() -> str:
    try:
        return f"mcua-jax/{importlib.metadata.version('mcua-jax')}"
    except importlib.metadata.PackageNotFoundError:  # a checkout that was not installed
        return "mcua-jax"


def _receive(url: str, part: Path) -> bool:
    """Completes `part`, and says whether it still holds bytes of an earlier request."""
    start = part.stat().st_size
    with _get(url, start) as response:
        if start and response.status_code == requests.codes.range_not_satisfiable:
            return True  # there is nothing more, and the checksum tells whether that is right
        response.raise_for_status()
        # A maintenance or login page must not replace the gigabytes that have arrived.
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise requests.RequestException("the server sent a web page in its place")
        if response.status_code != requests.codes.partial_content:
            start = 0  # the server ignores Range
        length = response.raw.length_remaining
        total = length and start + length
        with (
            part.open("ab" if start else "wb") as file,
            bar(part.stem, total, start, unit="B", unit_scale=True) as shown,
        ):
            # Some servers label a `.gz` file as compressed in transit, and decoding it would change its checksum.
            for chunk in response.raw.stream(2**16, decode_content=False):
                shown.update(file.write(chunk))
                file.flush()
    return start > 0


def _retrying[T](attempt: Callable[[], T], received: Callable[[], int] = lambda: 0) -> T:
    """Repeats after a failure that may pass. One that got further than any before it starts the count again."""
    waits, furthest = iter(WAITS), received()
    while True:
        try:
            return attempt()
        except _NETWORK_ERRORS as error:
            if received() > furthest:
                waits, furthest = iter(WAITS), received()
            if not _is_transient(error) or (wait := next(waits, None)) is None:
                raise
            wait = max(wait, _retry_after(error))
            log.warning(f"The download failed: {_reason(error)}. Trying again in {wait} s.")
            time.sleep(wait)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in _RETRY_STATUSES
    return True


def _retry_after(error: Exception) -> int:
    response = getattr(error, "response", None)
    seconds = "" if response is None else response.headers.get("Retry-After", "")
    return min(int(seconds), _LONGEST_WAIT) if seconds.isdecimal() else 0


def _reason(error: BaseException) -> str:
    """The status, or the innermost cause, which the libraries wrap in several lines of their own."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, urllib3.exceptions.IncompleteRead):
        return "the connection closed early"
    return getattr(error, "strerror", None) or str(error)


def _matches(file: Path, checksum: str) -> bool:
    algorithm, _, digest = checksum.partition(":")
    with file.open("rb") as stream:
        # Without the flag, a system in FIPS mode refuses MD5.
        return hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest() == digest
