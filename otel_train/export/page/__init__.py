"""The status page and the HTML report. Each is one document that loads nothing from elsewhere."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+)\.js";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:const|class|function|async function) (\w+))", re.MULTILINE)
_SLOT = re.compile(r"<!-- (policy|style|data|script) -->")


class Page(NamedTuple):
    html: bytes
    content_security_policy: str


@functools.cache
def status_page() -> Page:
    """Return the exporter's page, which polls the exporter, and the policy to send with it."""
    style, script = _read("page.css"), _joined_script("live")
    policy = f"{_policy(style, script)}; connect-src 'self'"
    return Page(_document(style=f"<style>{style}</style>", script=_script_tag(script)).encode(), policy)


def report_page(report: Mapping[str, Any]) -> str:
    """Return one HTML file that shows `report`, which must be strict JSON, and makes no request."""
    style, script = _read("page.css"), _joined_script("report")
    # Without a "<", no name can end the element or begin a comment in it.
    data = json.dumps(report, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return _document(
        policy=f'<meta http-equiv="Content-Security-Policy" content="{_policy(style, script)}">',
        style=f"<style>{style}</style>",
        data=f'<script type="application/json" id="report">{data}</script>',
        script=_script_tag(script),
    )


def _document(**parts: str) -> str:
    # One pass fills all slots, so that no user's text is taken for a slot.
    return _SLOT.sub(lambda slot: parts.get(slot[1], ""), _read("page.html"))


def _joined_script(entry: str) -> str:
    """Return the module `entry` of the folder script/ and all that it imports, as one script.

    Each module keeps a scope of its own. Exported names share one, so a name that is exported twice is a syntax error.
    """
    modules: dict[str, str] = {}

    def add(name: str) -> None:
        source = _read("script", f"{name}.js")
        for imported in _IMPORT.findall(source):
            if imported not in modules:
                add(imported)
        names = ", ".join(export[2] for export in _EXPORT.finditer(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub("", source))
        modules[name] = f"const {{ {names} }} = (() => {{\n{body}return {{ {names} }};\n}})();\n"

    add(entry)
    return "".join(modules.values())


def _script_tag(script: str) -> str:
    return f'<script type="module">{script}</script>'


def _read(*parts: str) -> str:
    path = resources.files(__name__)
    for part in parts:
        path /= part
    return path.read_text("utf-8")


def _policy(style: str, script: str) -> str:
    return f"default-src 'none'; base-uri 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
