"""Follows docs/tutorial.md as a reader does, and compares what each command prints with the page."""

import itertools
import re
import shutil
import signal
import socket
import subprocess
import urllib.request
from http.cookiejar import CookieJar

import psutil

from tests.support.manual import tokens

PAGE = "docs/tutorial.md"
HOST_ON_THE_PAGE = "laptop"
FOLDER_ON_THE_PAGE = "/home/me/tutorial"
PROGRAMS = ("grep", "head", "sleep")  # What its commands need besides a shell, Python and Milepost.

# What depends on the clock, on the moment of the kill or on the processor's rounding, and what stands for it.
VARYING = {
    r"\d{4}-\d\d-\d\d \d\d:\d\d": "DATE",
    r"(DEAD( +0)?) +[23]\d\d": r"\1 STEP",
    r"(steps 201 to) [23]\d\d( match the record, in) \d+ points and \d+ fingerprints?": r"\1 STEP\2 POINTS",
    r"127\.0\.0\.1:\d+/\?token=\S+": "ADDRESS",
    r"\d+\.\d{3,}": "NUMBER",
}


def follow(folder, environment):
    """Yields each block of commands, with what the page shows and what it printed."""
    parsed = [token for token in tokens(PAGE) if token.type in ("inline", "fence")]
    for before, (block, after) in zip(parsed, itertools.pairwise(parsed[1:]), strict=False):
        if block.info == "python":
            [name] = re.findall(r"Save this script as `(\w+\.py)`", before.content)
            (folder / name).write_text(block.content)
        elif block.info == "diff":
            [name] = re.findall(r"`(\w+\.py)`", before.content)
            apply_diff(folder / name, block.content)
        elif block.info == "sh":
            assert after.info == "text", f"the page does not show what this prints: {block.content}"
            printed = run_commands(block.content, folder, environment).replace(str(folder), FOLDER_ON_THE_PAGE)
            printed = re.sub(rf"(?<=:\d\d  ){re.escape(socket.gethostname())}", HOST_ON_THE_PAGE, printed)
            yield block.content, after.content, printed


def apply_diff(script, diff):
    lines = diff.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if line[0] in " -")
    new = "".join(line[1:] for line in lines if line[0] in " +")
    text = script.read_text()
    assert text.count(old) == 1
    script.write_text(text.replace(old, new))


def run_commands(commands, folder, environment):
    # `timeout` ends the shell's whole group, with a script in the background, if a command never returns.
    shell = [shutil.which("timeout"), "240", shutil.which("bash"), "-e", "-c", commands]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(shell, cwd=folder, env=environment, **options) as process:
        printed = ""
        if commands == "milepost view\n":
            try:
                printed = visit(process.stdout)
            finally:
                # As one Ctrl-C does. `timeout` would pass the signal on twice, to its child and to its group.
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.send_signal(signal.SIGINT)
        printed += process.stdout.read()
    assert process.returncode == 0, f"exit code {process.returncode}:\n{printed}"
    return printed


def visit(output):
    """Open the address that the server prints, and return its line."""
    line = output.readline()
    [address] = re.findall(r"http://127\.0\.0\.1:\S+", line)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(CookieJar())
    )
    with opener.open(address, timeout=120) as page:
        assert "unbroken" in page.read().decode()
    return line


def comparable(output):
    for pattern, replacement in VARYING.items():
        output = re.sub(pattern, replacement, output)
    lines = [line.split() for line in output.splitlines() if "Killed" not in line]  # Each shell has its own words.
    # Where Milepost's messages come among the script's lines depends on the moment of the kill.
    return sorted(lines, key=lambda words: words[:1] != ["milepost:"])
