import shutil
from pathlib import Path

import msgspec
import pytest

from mmref.tools.catalogue import BACKENDS, evidence, versions
from mmref.tools.catalogue.vllm import NORMALISED_TWICE

ROOT = Path(__file__).parents[3]
SPLIT = BACKENDS["vllm"].deployment("E/PD")
PASSED = dict.fromkeys(("pictures", "baseline"), evidence.Outcome("pass"))


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.fixture
def record(checkout, monkeypatch):
    """Replace the recorded runs with a good one of E/PD, changed as asked."""

    def write(**changes):
        digest = evidence.script_hash(checkout / SPLIT.script)
        run = evidence.Run("", SPLIT.script, digest, "m", "cpu", versions("vllm"), "2027-01-01", "", "", 1, PASSED)
        (checkout / "runs.json").write_bytes(msgspec.json.encode([msgspec.structs.replace(run, **changes)]))
        monkeypatch.setattr(evidence, "RUNS", checkout / "runs.json")

    return write


def test_a_run_vouches_only_for_what_it_sent(checkout, record):
    record()
    assert evidence.of_pattern(SPLIT, checkout).level == "ran"
    assert [evidence.of_modality(SPLIT, each, checkout).level for each in SPLIT.media] == ["ran", "parsed", "parsed"]
    assert evidence.of_pattern(BACKENDS["vllm"].deployment("E/P/D"), checkout).level == "parsed"
    assert evidence.of_pattern(BACKENDS["vllm"].deployment("E/PD", standalone=True), checkout).level == "documented"
    assert [evidence.of_input("vllm", form, checkout).level for form in ("url", "embeddings")] == ["parsed", "no"]


def test_an_edited_script_drops_to_parsed(checkout, record):
    record()
    script = checkout / SPLIT.script
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
    assert evidence.of_pattern(SPLIT, checkout).level == "ran"
    script.write_text(script.read_text().replace("nixl-read", "local"))
    assert evidence.of_pattern(SPLIT, checkout) == evidence.Evidence("parsed", SPLIT.support)


@pytest.mark.parametrize(
    "changes",
    [
        {"probes": PASSED | {"baseline": evidence.Outcome("fail")}},
        {"probes": PASSED | {"pictures": evidence.Outcome("fail")}},
        {"probes": PASSED | {"baseline": evidence.Outcome("not testable")}},
        {"versions": versions("vllm") | {"vllm": "0.1"}},
        {"without_fix_for": NORMALISED_TWICE.name},
    ],
    ids=["disagrees", "ignores the images", "no baseline", "another release", "a changed script"],
)
def test_other_runs_are_no_evidence(checkout, record, changes):
    record(**changes)
    assert evidence.of_pattern(SPLIT, checkout).level == "parsed"


def test_the_recorded_runs_show_the_fault_and_the_fix():
    runs = [run for run in evidence.runs() if run.script]
    faulty = [run for run in runs if run.without_fix_for == NORMALISED_TWICE.name]
    mended = [run for run in runs if run not in faulty]
    assert {Path(run.script).stem for run in faulty} == {"e_pd", "e_p_d"}
    assert {run.script for run in faulty} <= {run.script for run in mended}
    assert all(run.probes["baseline"].status == "fail" for run in faulty)
    assert all(run.agrees and run.follows_images for run in mended)


def test_each_recorded_failure_recurred_with_its_saved_requests():
    findings = [finding for run in evidence.runs() for outcome in run.probes.values() for finding in outcome.findings]
    assert findings
    assert [finding.problem for finding in findings if not finding.confirmed] == []
