"""What `python -m mmref.maintain.evidence --check` takes for a change."""

import pytest

from mmref.maintain.evidence.__main__ import RECORDS, differences
from mmref.maintain.evidence.sweeps import SWEEPS
from mmref.tools.sweep.record import ProbeRecord, read_record


@pytest.fixture
def records():
    return [read_record(RECORDS / "vllm-video.json") for _ in range(2)]


def test_figures_and_dates_may_vary(records):
    old, new = records
    new.layouts[0].date = "2000-01-01"
    new.layouts[0].probes["noise"] = ProbeRecord("pass", "another figure")
    assert differences(old, new) == []


def test_each_changed_status_is_named(records):
    old, new = records
    new.layouts[0].status = "wrong"
    new.layouts[0].probes["pictures"] = ProbeRecord("fail")
    del new.layouts[0].probes["video"]
    assert differences(old, new) == [
        "EPD: was ok, is wrong",
        "EPD, pictures: was pass, is fail",
        "EPD, video: was pass, is absent",
    ]


@pytest.mark.parametrize("name", SWEEPS)
def test_every_sweep_has_its_record(name):
    record = read_record(RECORDS / f"{name}.json")
    assert record.setup.backend == SWEEPS[name].backend
    assert {layout.name for layout in record.layouts if not layout.own_script} == set(SWEEPS[name].patterns)
