import os
import sys
from itertools import permutations
from random import Random

import pytest

from mmref.tools import media


def test_no_word_is_part_of_another():
    assert not any(one in other for one, other in permutations(media.WORDS, 2))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's scheduling policy")
def test_encoding_av1_leaves_the_caller_its_priority():
    [card], before = media.cards(Random(1), 1, (224, 168)), os.sched_getscheduler(0)
    media.video([card.image] * 2, 2, "", "libsvtav1")
    assert os.sched_getscheduler(0) == before
