"""A report as HTML that needs no kernel and no network, in two parts.

The *report* is the static report, with the live panel inside a comment. Its *companion* has the
still pictures, and the script that puts the live panel in place of both. Sanitisers drop comments
and scripts, so the live panel appears only where the page is trusted.

They are apart because nbconvert's sanitiser prints `<img>` and `<script>` as text. It passes over
an output that has a JavaScript form, as the companion does.
"""

from __future__ import annotations

import json

from ..report import Report
from . import assets, interactive, static, table


def to_html(report: Report, status: str = "", graphs: bool = True, key: str = "page") -> str:
    """`key` is a word that ties the report to its companion."""
    modules = table.to_html(report) if report.modules else ""
    if not report.findings:
        return (modules or static.without_findings(report)) + static.hints(report)
    hide_stills = assets.read("stills.css").replace("KEY", key)
    panel = f"<style>{hide_stills}</style>{interactive.to_html(report, status, graphs)}"
    return (
        f'{modules}<div class="ag-report tex2jax_ignore mathjax_ignore" data-ag-report="{key}">'
        f"{static.to_html(report, status)}<!--{panel}--></div>"
    )


def companion_script(key: str) -> str:
    return f"({assets.read('wake.js').strip().removesuffix(';')})({json.dumps(key)});"


def companion(report: Report, graphs: bool = True, key: str = "page") -> str:
    return (
        f'<div class="ag-stills tex2jax_ignore mathjax_ignore" data-ag-stills="{key}">'
        f"{static.pictures(report) if graphs else ''}"
        f"<script>{companion_script(key)}</script></div>"
    )


def to_page(report: Report) -> str:
    after = companion(report) if report.findings else static.environment(report)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>autograd report</title>'
        '<meta name="viewport" content="width=device-width,initial-scale=1"></head>'
        f'<body class="ag-own-page">{to_html(report)}{after}</body></html>\n'
    )
