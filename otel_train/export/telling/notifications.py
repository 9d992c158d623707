"""The receivers of `--notify`. Their URLs are secrets, so the log knows each only by its number."""

from __future__ import annotations

import base64
import html
import json
import logging
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
import warnings
from collections.abc import Sequence

from otel_train.export.telling import NotifyError
from otel_train.export.telling.changes import ENDED, Change
from otel_train.export.telling.outbox import DeliveryError, Receiver
from otel_train.model.kinds import CRITICAL, WARNING
from otel_train.settings import NOTIFY_VARIABLE
from otel_train.version import __version__

logger = logging.getLogger("otel_train")

# A receiver that answers late has often taken the message, and would get it twice if we gave up early.
_ANSWER_SECONDS = 30.0
_WORTH_RETRYING = (404, 408, 425, 429)  # A proxy may answer 404 while what is behind it starts.
_LIBRARIES_THAT_LOG_URLS = ("apprise", "oauthlib", "requests", "requests_oauthlib", "urllib3")
_ZERO_WIDTH_SPACE = "\u200b"


def receivers_of(urls: Sequence[str]) -> list[Receiver]:
    """Check each URL, or raise NotifyError. Nothing is sent."""
    receivers: list[Receiver] = []
    for number, url in enumerate(dict.fromkeys(urls), 1):
        scheme = re.match(r"([a-z][a-z0-9+.-]*)://\S*\Z", url, re.IGNORECASE)
        if not scheme:
            raise _bad_url(number, "must begin with a scheme such as https://, and have no spaces")
        receivers.append((_Webhook if scheme[1].lower() in ("http", "https") else _AppriseService)(url, number))
    return receivers


def _bad_url(number: int, problem: str) -> NotifyError:
    return NotifyError(f"URL {number} of --notify or {NOTIFY_VARIABLE} {problem}.")


def _without_mentions(text: str) -> str:
    """Keep `@everyone` or `<!channel>` in a run's name or an error message from alerting a whole chat."""
    return re.sub(r"(@(?=[\w&*])|<(?=[!#@]))", rf"\1{_ZERO_WIDTH_SPACE}", text)


class _Notified:
    def __init__(self, url: str, number: int) -> None:
        self.address = url
        self._number = number

    def wants(self, change: Change) -> bool:
        return change.finding.reaches(WARNING) and not change.finding.muted

    def report(self, problem: str) -> None:
        logger.warning("The receiver at URL %d of --notify %s", self._number, problem)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects. urllib would follow with a GET, which loses the message and still looks like a success."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


class _Webhook(_Notified):
    def __init__(self, url: str, number: int) -> None:
        super().__init__(url, number)
        self._headers = {"Content-Type": "application/json", "User-Agent": f"otel-train/{__version__}"}
        try:
            parts = urllib.parse.urlsplit(url)
            credentials, _, place = parts.netloc.rpartition("@")
            is_valid = bool((parts.hostname or "").encode("idna")) and parts.port != 0 and url.isprintable()
        except ValueError:
            is_valid = False
        if not is_valid:
            raise _bad_url(number, "needs a valid host, and a port from 1 to 65535 if it has one")
        if credentials:
            pair = urllib.parse.unquote_to_bytes(credentials if ":" in credentials else f"{credentials}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        path, query = (re.sub(r"[^!-~]+", lambda found: urllib.parse.quote(found[0]), part) for part in parts[2:4])
        self._url = urllib.parse.urlunsplit((parts.scheme, place, path, query, ""))

    def send(self, change: Change) -> None:
        # Slack takes &, < and > for markup unless they are escaped.
        text = _without_mentions(html.escape(change.text, quote=False))
        body = json.dumps({**change.finding.to_json(), "event": change.event, "text": text}).encode()
        request = urllib.request.Request(self._url, body, self._headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_ANSWER_SECONDS).close()
        except urllib.error.HTTPError as error:
            error.close()
            is_final = error.code < 500 and error.code not in _WORTH_RETRYING
            raise DeliveryError(f"HTTP status {error.code}", is_final=is_final) from None
        except OSError as error:
            raise DeliveryError(_reason_for(error.reason if type(error) is urllib.error.URLError else error)) from None


def _reason_for(error: object) -> str:
    if isinstance(error, ssl.SSLError):  # Its text names the host.
        return f"TLS failed with {error.reason}"
    if isinstance(error, TimeoutError):
        return f"no answer in {_ANSWER_SECONDS:g} s"
    return getattr(error, "strerror", None) or type(error).__name__


class _AppriseService(_Notified):
    def __init__(self, url: str, number: int) -> None:
        super().__init__(url, number)
        for name in _LIBRARIES_THAT_LOG_URLS:
            logging.getLogger(name).addHandler(logging.NullHandler())
            logging.getLogger(name).propagate = False
            warnings.filterwarnings("ignore", module=name)
        try:
            import apprise
        except ImportError:
            raise _bad_url(number, "is not http or https, so it needs Apprise. Install otel-train[notify]") from None
        # With a time limit, Apprise would send from a thread that Python waits for as it exits.
        self._apprise = apprise.Apprise(asset=apprise.AppriseAsset(service_timeout=0))
        try:
            is_valid = self._apprise.add([url])
        except Exception:
            is_valid = False
        if not is_valid:
            raise _bad_url(number, "is not one that Apprise accepts. Check its scheme and its tokens")

    def send(self, change: Change) -> None:
        severity = "failure" if change.finding.severity == CRITICAL else "warning"
        kind = "success" if change.event == ENDED else severity
        # Some services drop or cut a title, so the body has everything.
        title = _without_mentions(f"otel-train: {change.finding.kind} {change.event}")
        if not self._apprise.notify(_without_mentions(change.text), title, kind, body_format="text"):
            raise DeliveryError("Apprise could not deliver it")
