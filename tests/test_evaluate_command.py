"""`mcjax evaluate`."""

import json
from pathlib import Path

import numpy as np
import pytest

from mcjax.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("state,action,reward,prob\n0,0,1,0.5\n0,1,3,0.5\n")
    Path("bare.csv").write_text("0;1;0,5\n1;3;0,5\n")
    Path("bad.csv").write_text("state,action,reward,prob\n0,0,1,0.5\n0,1,3,-0.693\n")
    Path("policy.csv").write_text("state,action,probability\n0,0,0.25\n0,1,0.75\n")
    np.save("policy.npy", [[0.25, 0.75]])


def test_text_leads_with_the_value_and_the_verdict(capsys):
    assert main(["evaluate", "log.csv", "--policy", "policy.csv"]) == 0
    first = capsys.readouterr().out.splitlines()[0]
    assert first.startswith("Value 2.5,") and first.endswith("NOT RELIABLE")


def test_json_has_null_for_what_is_undefined(capsys):
    options = "--columns action=0,reward=1 --columns behavior_prob=2 --decimal , --json"
    assert main(["evaluate", "bare.csv", "--policy", "policy.npy", *options.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["value"] == report["estimates"]["weighted"]["value"] == pytest.approx(2.5)
    assert report["bound"] == [None, None] and report["reliable"] is False


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("bad.csv", "bad.csv, row 3, column 'prob' is '-0.693'"),
        ("bare.csv", "--columns"),
        ("absent.csv", "absent.csv does not exist"),
    ],
)
def test_bad_input_gives_one_line_and_a_failure(capsys, log, message):
    assert main(["evaluate", log, "--policy", "policy.csv"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
