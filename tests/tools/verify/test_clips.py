"""The video probe, on scripted answers."""

import asyncio

import pytest

from mmref.tools.endpoint import Reply, ReplyChoice, ReplyToken
from mmref.tools.verify.probes import clips
from mmref.tools.verify.session import Session


class Guesser:
    """Says the clip's word, except in VP9, where a rival that was `lead` nats behind is as far ahead."""

    def __init__(self, lead):
        self.lead = lead

    async def chat(self, body):
        label = getattr(body["messages"][0]["content"][0], "label", "")
        if " in " not in label:
            return Reply(status=400, error="only video")
        word, codec = label.split()[-3::2]
        first, second = ("rival", word) if codec == "VP9" else (word, "rival")
        top = [ReplyToken(first, -1), ReplyToken(second, -1 - self.lead)]
        return Reply([ReplyChoice(first, [ReplyToken(first, -1, top)])])


@pytest.mark.parametrize(("lead", "failures"), [(0.01, 0), (2, 1)])
def test_losing_the_word_is_a_fault_only_beyond_a_near_tie(lead, failures):
    session = Session(Guesser(lead), seed=0)
    asyncio.run(clips.video(session))
    assert len(session.tally.failures) == failures
