"""What a file in docs/records must be. These checks are all that stands between a contributed record and the site."""

import json
import re
from collections import Counter

import msgspec
import pytest

from handbook.evidence import all_cells
from handbook.records import FOLDER, notes, recorded, records
from mmref.errors import UserError
from mmref.maintain.evidence.sweeps import SWEEPS
from mmref.tools.catalogue import BACKENDS
from mmref.tools.sweep.privacy import PATTERNS
from mmref.tools.sweep.record import ONE_WORKER, read_record
from mmref.tools.sweep.verdict import judge, wrong_probes
from tests.docs.planted import failure, record


def leaves(value, place=()):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*place, key))
    else:
        yield place, value


def problems(path):
    try:
        read = read_record(path)
        for layout in read.layouts:
            read.options(layout)
    except UserError as error:
        yield str(error)
        return
    raw = json.loads(path.read_text(encoding="utf-8"))
    if "format" not in raw:
        yield "it does not say which format it has"
    known = dict(leaves(msgspec.json.decode(read.json())))
    for place, value in leaves(raw):
        if place not in known:
            yield f"{place} is not part of a record"
        for text in (each for each in (*place, value) if isinstance(each, str)):
            if any(re.sub(pattern, harmless, text) != text for pattern, harmless in PATTERNS.items()):
                yield f"{place} holds a path, a host name or a key"
    if read.setup.backend not in BACKENDS:
        yield f"there is no backend {read.setup.backend}"
    if not read.credit.by:
        yield "it does not say who ran it: give --by"
    yield from contradictions(read)


def contradictions(read):
    for layout in read.layouts:
        wrong = wrong_probes(layout, None if layout.name == ONE_WORKER else read.layout(ONE_WORKER))
        if layout.status != "failed" and (layout.status, layout.reason) != ("wrong" if wrong else "ok", wrong):
            yield f"the status of {layout.name} does not follow from its probes"
        if any(bool(probe.problems) != (probe.status == "fail") for probe in layout.probes.values()):
            yield f"a probe of {layout.name} has a status that its problems contradict"
        if layout.goodput is not None and not (layout.status == "ok" and layout.runs):
            yield f"{layout.name} has a goodput, but was not timed"
        if not re.fullmatch(r"\d{4}-\d\d-\d\d", layout.date):
            yield f"{layout.name} has no date"
    claimed = read.recommended, read.tied, read.verdict
    judge(read)
    if claimed != (read.recommended, read.tied, read.verdict):
        yield f"the verdict does not follow from the figures, which give: {read.verdict}"


def problems_of_notes():
    cells, failed = all_cells(), [(run, probe) for run in recorded() for probe in run.failed_probes]
    keys = {f"{run.name}/{layout}/{probe}" for run, probe in failed for layout in (run.layout.name, "*")}
    yield from (f"the note {key} is about no failed probe" for key in notes().faults if key not in keys)
    not_run = [cell for cell in cells if cell.level in ("parsed", "documented")]
    for key, text in notes().obstacles.items():
        if not any(cell.anchor.startswith(key) and cell.obstacle == text for cell in not_run):
            yield f"the obstacle {key} is shown for no cell"
    yield from (f"{cell.anchor} has no run, and no note says why" for cell in not_run if not cell.obstacle)
    unexplained = [(cell, probe) for cell in cells for probe in cell.faults if not cell.run.note(probe)]
    yield from (f"{cell.anchor} shows that {probe} failed, and no note says why" for cell, probe in unexplained)


@pytest.mark.parametrize("path", sorted(set(FOLDER.iterdir()) - {FOLDER / "notes.toml"}), ids=lambda path: path.name)
def test_record_is_sound(path):
    assert path.suffix == ".json"
    assert list(problems(path)) == []


def test_each_run_has_an_address_of_its_own():
    assert [anchor for anchor, count in Counter(run.anchor for run in recorded()).items() if count > 1] == []


def test_the_notes_explain_all_that_they_must_and_nothing_else():
    if found := list(problems_of_notes()):
        pytest.fail("\n".join(["In docs/records/notes.toml:", *found]), pytrace=False)


@pytest.mark.parametrize("name", SWEEPS)
def test_every_declared_sweep_has_a_record_of_todays_scripts(name):
    again = f"run `python -m mmref.maintain.evidence {name}`"
    assert name in list(records()), again
    found = records()[name]
    assert found.setup.backend == SWEEPS[name].backend
    assert set(SWEEPS[name].patterns) <= {layout.name for layout in found.layouts if found.is_current(layout)}, again


# What a sound record says, the edit that spoils it, and the complaint.
SPOILT = {
    "not JSON": ('"setup":', "setup:", "is not a record"),
    "a wrong type": ('"cores": 2', '"cores": "two"', "is not a record"),
    "a later format": ('"format": 1,', '"format": 2,', "has format 2"),
    "no format": ('"format": 1,', "", "which format"),
    "a stray field": ('"seed": 0', '"seed": 0, "prompt": "Hello"', "not part of a record"),
    "no such backend": ('"backend": "vllm"', '"backend": "other"', "no backend"),
    "no such pattern": ('"pattern": "E/PD"', '"pattern": "D/E"', "D/E"),
    "nobody": ("A. Tester", "", "who ran it"),
    "a path": ("Qwen/Qwen3", "/home/someone/Qwen3", "holds a path"),
    "a host": ("Xeon", "http://node7.example/x", "holds a path"),
    "an address": ("Xeon", "192.0.2.7", "holds a path"),
    "a key": ("Xeon", "hf_" + "a" * 30, "holds a path"),
    "a failure called ok": ('"status": "pass"', '"status": "fail", "problems": ["x"]', "from its probes"),
    "a failure called a pass": ('"status": "pass"', '"status": "pass", "problems": ["x"]', "problems contradict"),
    "a goodput from nowhere": ('"goodput": null', '"goodput": 9', "was not timed"),
    "no date": ("2027-01-01", "", "no date"),
    "another winner": ('"recommended": null', '"recommended": "E/PD"', "from the figures"),
    "another verdict": ("Nothing was timed", "Run E/PD", "from the figures"),
}


@pytest.mark.parametrize(("old", "new", "complaint"), SPOILT.values(), ids=SPOILT)
def test_a_spoilt_record_is_found(tmp_path, old, new, complaint):
    path = tmp_path / "a.json"
    path.write_bytes(record().json())
    assert list(problems(path)) == []
    path.write_text(path.read_text().replace(old, new))
    assert complaint in "\n".join(problems(path))


def test_a_name_that_cannot_go_into_a_link_is_refused(use_records):
    use_records(**{"a)b": record()})
    with pytest.raises(UserError, match="name a record with"):
        records()


NOTES = '[faults]\n"a/*/video" = "Why"\n[obstacles]\nvllm = "A"\nsglang = "B"\ntrtllm = "C"\nmmref = "D"\n'


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("a/*/video", "a/EPD/video", "a/EPD/video is about no failed probe"),
        ("a/*/video", "b/*/video", "vllm-e-pd-video shows that video failed"),
        ('sglang = "B"', "", "sglang-epd has no run"),
        ('"D"', '"D"\nvllm-data-url = "It has run since"', "vllm-data-url is shown for no cell"),
        ('"D"', '"D"\nvlm = "A slip"', "vlm is shown for no cell"),
    ],
)
def test_a_missing_or_stale_note_is_found(use_records, old, new, complaint):
    made = record()
    made.layout("E/PD").probes["video"] = failure()
    use_records(NOTES, a=made)
    assert list(problems_of_notes()) == []
    use_records(NOTES.replace(old, new), a=made)
    assert complaint in "\n".join(problems_of_notes())
