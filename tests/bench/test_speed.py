"""The arithmetic and the reports of the speed benchmark. No test here judges a speed."""

import re
from xml.etree import ElementTree

import pytest

from bench.llama_bench import LlamaBench
from bench.speed.chart import chart
from bench.speed.contenders import Lengths, combined_rate, interleave, our_server, through_http
from bench.speed.report import fill_in, sections
from bench.speed.results import EIGHTH, Check, Comparison, Result
from tests.support.paths import ROOT, SAPLING


def comparison(measure="decode", ours=(20,), theirs=(10,), limit=(40,), **fields):
    named = {"model": "A <model>", "instruction_set": "avx512", "peer": "Q8_0", "target": 2} | fields
    return Comparison(measure=measure, our_samples=ours, peer_samples=theirs, limit_samples=limit, **named)


def test_contenders_take_turns_at_each_trial_in_alternating_order():
    calls = []

    def contender(name):
        return lambda trial: calls.append(name + trial) or {trial: len(calls)}

    samples = interleave({"a": contender("a"), "b": contender("b")}, ["1", "2"], rounds=2)
    assert calls == ["a1", "b1", "a2", "b2", "b1", "a1", "b2", "a2"]
    assert samples["a"] == {"1": [1, 6], "2": [3, 8]}


def test_streams_count_only_while_all_of_them_run():
    # Alone a stream gets a token every 0.1 s, and beside the other every 0.5 s.
    assert combined_rate([[0.8, 0.9, 1, 1.5, 2, 2.5], [1.01, 1.51, 2.01, 2.51, 2.61]]) == pytest.approx(4)


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"ours": (1, 20, 21)}, "met"),
        ({"ours": (19, 19.9, 99)}, "missed"),
        ({"ours": (17,), "limit": (20,)}, "met by share"),
        ({"ours": (17,), "limit": (20,), "enough_share": 0.9}, "missed"),
        ({"ours": (16.9,), "limit": (20,)}, "missed"),
        ({"ours": (17,), "limit": (20,), "measure": "streams"}, "missed"),
    ],
)
def test_a_target_is_judged_on_medians(fields, verdict):
    assert comparison(**fields).verdict == verdict


def test_the_headline_and_the_chart_show_the_peers_fastest_file():
    comparisons = [comparison(theirs=(5,), peer="slow"), comparison(theirs=(8,), peer="fast")]
    texts = sections([Result(comparisons=comparisons)])
    assert "| A <model> |  | 20.0 (2.5×) |  |" in texts["headline"]
    assert "| 20.0 (50%) | 5.0 (12%), slow | 40.0 | 4.00× | 2×, met |" in texts["rates"]
    labels = [element.text for element in ElementTree.fromstring(chart(comparisons, "a & b"))]
    assert {"A <model>", "a & b", "20.0 · 2.5×", "8.0 · llama.cpp"} <= set(labels)


def test_across_runs_the_strongest_peer_is_the_one_that_we_lead_by_least():
    quiet, busy = comparison(ours=[40], theirs=[20]), comparison(ours=[18], theirs=[15], peer="ik_llama.cpp")
    for comparisons in [quiet, busy], [busy, quiet]:
        assert "15.0 · ik_llama.cpp" in chart(comparisons, "")


def test_the_readme_leads_with_the_whole_27b():
    texts = sections(
        [Result(whole_27b={"decode": 4.26, "prefill": 10}, comparisons=[comparison(model=f"{EIGHTH}, deep")])]
    )
    readme = fill_in((ROOT / "README.md").read_text(), texts)
    assert "writes **4.3 tokens a second** and reads 10.0" in readme
    assert "**15 minutes**" in readme
    assert EIGHTH not in readme


def test_publishing_replaces_the_figures_and_nothing_else():
    page = (ROOT / "docs/performance.md").read_text()
    check = Check(what="Waiting", figure=r"3 \1 ms", target="under 2 ms", met=False)
    texts = sections([Result(comparisons=[comparison()], checks=[check])])
    filled = fill_in(page, texts)
    assert r"| Waiting | 3 \1 ms | under 2 ms, missed |" in filled
    emptied = fill_in(filled, sections([]))
    assert "Waiting" not in emptied
    assert emptied == fill_in(page, sections([]))
    assert re.findall("^#.*", emptied, re.MULTILINE) == re.findall("^#.*", page, re.MULTILINE)


@pytest.mark.parametrize(
    ("usage", "name", "flags"),
    [("-rtr, --run-time-repack", "ik_llama.cpp", "-rtr 1 -p 0 -n 0 -gp 99,8"), ("", "llama-bench", "-p 0 -n 8 -d 99")],
)
def test_each_kind_of_llama_bench_gets_its_own_flags(usage, name, flags, tmp_path):
    path = tmp_path / "llama-bench"
    report = 'Repacked [3] tensors\n[\n{"build_commit": "abc", "avg_ts": 12.5}\n]'
    path.write_text(f"#!/bin/sh\necho \"$@\" > \"$0.flags\"\necho '{usage}'\necho '{report}'\n")
    path.chmod(0o755)
    program = LlamaBench(path)
    assert program.decode_rate(SAPLING, "q8_0", 2, steps=8, depth=99) == 12.5
    assert path.with_suffix(".flags").read_text().endswith(f"-ctk q8_0 -ctv q8_0 -fa 1 {flags}\n")
    assert (program.name, program.commit) == (name, "abc")


def test_a_missing_llama_bench_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot run .*absent: No such file"):
        LlamaBench(tmp_path / "absent").prefill_rate(SAPLING, "f16", 2, 8)


@pytest.mark.slow
def test_every_trial_runs_through_a_real_server():
    with our_server(SAPLING, slots=2, threads=1) as server:
        shallow = through_http(server, Lengths(decode_steps=8, stream_steps=500, streams=2))
        deep = through_http(server, Lengths(decode_steps=8, depth=256))
        rates = [shallow("prefill"), shallow("decode"), shallow("streams"), deep("deep"), deep("deep")]
    assert list(map(list, rates)) == [["prefill"], ["decode"], ["streams"], *[["prefill", "decode"]] * 2]
    assert all(rate > 0 for measures in rates for rate in measures.values())
