"""Opens a report in headless Chromium, and says what a reader would see."""

import html
import json
import os
import re
import shutil
import subprocess
import unicodedata

import pytest

_PROBE = """<iframe src="{name}" style="width:{width}px;height:900px" onload="
  const page = this.contentDocument, box = element => element.getBoundingClientRect();
  document.body.textContent = JSON.stringify({{
    text: page.body.innerText,
    charts: [...page.querySelectorAll('figure > svg')].map(svg => [svg.previousSibling?.textContent, box(svg).height]),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    active: page.querySelectorAll('script, img, iframe, link, [onerror]').length,
    fetched: this.contentWindow.performance.getEntriesByType('resource').length,
  }})"></iframe>"""


def chromium(folder, *arguments):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files" + " --no-sandbox" * (os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [program, *flags.split(), offline, f"--user-data-dir={folder}/profile", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def seen_in_browser(report, width=1100):
    (probe := report.with_name("probe.html")).write_text(_PROBE.format(name=report.name, width=width))
    dump = chromium(report.parent, "--dump-dom", probe.as_uri())
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dump, re.DOTALL)[1]))


def printed(report, paper):
    """The text of each sheet, with a line end wherever the browser ended a line."""
    if not shutil.which("pdftotext"):
        pytest.skip("poppler-utils is not installed")
    page, pdf = report.with_name(f"{paper}.html"), report.with_name(f"{paper}.pdf")
    page.write_text(report.read_text().replace("</head>", f"<style>@page {{ size: {paper} }}</style></head>"))
    chromium(report.parent, "--no-pdf-header-footer", f"--print-to-pdf={pdf}", page.as_uri())
    text = subprocess.run(["pdftotext", "-raw", pdf, "-"], capture_output=True, text=True, check=True).stdout
    return unicodedata.normalize("NFKC", text).split("\f")[:-1]  # without ligatures
