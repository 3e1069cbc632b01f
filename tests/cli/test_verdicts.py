"""What the commands say about resumes."""

import html
import json
import math
import re
from pathlib import Path

import milepost
from tests.support.resumed import EVIDENCE, amend, resumed


def listed(cli, *options):
    return {row["name"]: row["verdict"] for row in json.loads(cli("ls", "--json", *options).out)}


def test_a_run_has_the_worst_verdict_of_the_resumes_on_its_branch(cli, mongo_url):
    resumed("runs", "once")
    resumed("runs", "good", "verified", "verified")
    resumed("runs", "unknown", "unchecked", "verified")
    resumed("runs", "rounded", "close", "unchecked")
    resumed("runs", "bad", "verified", "diverged", "close")
    amend(Path("runs/bad"), 3, result=math.nan)
    resumed("runs", "early-fork", fork="bad@2")
    resumed("runs", "late-fork", fork="bad@12")
    resumed("runs", "resumed-fork", "verified", fork="bad@6")
    rewound = resumed("runs", "rewound", "diverged", "verified")
    amend(Path("runs/rewound"), 3, base=rewound.attempts[1].base)
    expected = {"once": None, "good": "verified", "unknown": "unchecked", "rounded": "close", "bad": "diverged"}
    expected |= {"early-fork": None, "late-fork": "diverged", "resumed-fork": "verified", "rewound": "verified"}
    assert listed(cli) == expected
    assert cli("ls", "bad").out.split("\n")[1].split()[:4] == ["bad", "COMPLETED", "16", "diverged"]
    assert cli("sync", mongo_url).code == 0
    assert listed(cli, "--root", mongo_url) == expected

    Path("runs/good/attempts/0002/attempt.json").write_text("[]")
    assert listed(cli, "good") == {"good": "unchecked"}


def test_show_gives_each_verdict_and_its_grounds_once_and_calls_only_the_verified_exact(cli):
    resumed("runs", "a", "verified", "unchecked", "diverged", "verified")
    amend(Path("runs/a"), 5, inexact=["the CPU changed"])
    attempts = json.loads(cli("show", "a", "--json").out)["attempts"]
    assert [(one["verdict"], one["exact"]) for one in attempts] == [
        (None, None),
        ("verified", True),
        ("unchecked", None),
        ("diverged", False),
        ("verified", False),
    ]
    assert attempts[3]["evidence"] == EVIDENCE["diverged"]
    assert re.findall(r"attempt \d: .*", cli("show", "a").out) == [
        f"attempt 2: {EVIDENCE['verified']}",
        f"attempt 4: {EVIDENCE['diverged']}",
        f"attempt 5: {EVIDENCE['verified']}. Not exact: the CPU changed",
    ]


def test_the_report_leads_with_a_divergence_and_finds_nothing_in_volatile_curves(cli):
    resumed("runs", "a", "close", "diverged", "unchecked")
    with milepost.start("timed") as run:
        for _ in run.steps(2):
            run.log({"mfu": math.inf, "queue": math.nan, "loss": 1})
    amend(run.path, 1, volatile=["que*"])
    assert cli("report").code == 0
    sections = dict(re.findall(r'<section id="(\w+)">(.*?)</section>', Path("report.html").read_text(), re.DOTALL))
    badges = {name: re.findall('class="badge[^>]*>(?!completed)(.*?)<', text) for name, text in sections.items()}
    assert (badges["runs"], badges["findings"]) == (["diverged"], ["diverged", "inexact"])
    assert badges["lineage"] == ["close", "diverged", "unchecked"]
    assert EVIDENCE["diverged"] in html.unescape(sections["findings"])
