"""Opens a report in headless Chromium, and says what a reader would see."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

_PROBE = """<iframe src="{name}" style="width:1100px;height:900px" onload="
  const page = this.contentDocument, box = element => element.getBoundingClientRect();
  document.body.textContent = JSON.stringify({{
    text: page.body.innerText,
    charts: [...page.querySelectorAll('figure > svg')].map(svg => [svg.previousSibling.textContent, box(svg).height]),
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


def seen_in_browser(report):
    (probe := report.with_name("probe.html")).write_text(_PROBE.format(name=report.name))
    dump = chromium(report.parent, "--dump-dom", probe.as_uri())
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dump, re.DOTALL)[1]))
