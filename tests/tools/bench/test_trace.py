import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from mmref.errors import UserError
from mmref.tools import media
from mmref.tools.bench.trace import read_trace


def line(*content, **fields):
    return json.dumps({"messages": [{"role": "user", "content": list(content)}]} | fields, ensure_ascii=False)


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


TEXT = {"type": "text", "text": "Wie groß?\u2028Und wo?"}


@pytest.fixture
def read(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 40)).save(tmp_path / "a b.jpg", exif=exif)

    def read(text, encoding="utf-8"):
        (path := tmp_path / "trace.jsonl").write_bytes(text.encode(encoding))
        return read_trace(path, 7)

    return read


def test_media_is_measured_and_repeats_are_known(read, tmp_path):
    first, second, third = read(
        "\n".join(
            [
                line(image("a b.jpg"), TEXT, max_completion_tokens=3),
                json.dumps({"custom_id": "1", "body": json.loads(line(image("a b.jpg")))}),
                line(image((tmp_path / "a b.jpg").as_uri()), image("https://example.com/a.png")),
            ]
        )
    )
    assert first.items == second.items
    assert [item.size for item in first.items + third.items] == [(40, 60), (40, 60), None]
    assert (first.output_tokens, "max_tokens" in first.body, second.body["max_tokens"]) == (3, False, 7)
    inlined, remote = (part["image_url"]["url"] for part in third.body["messages"][0]["content"])
    assert remote == "https://example.com/a.png"
    assert read(line(image(inlined)))[0].items[0].size == (40, 60)


def test_sound_is_measured_and_text_is_counted_in_bytes(read):
    sound = media.audio_part(media.tune([440] * 3, 16000), 16000, "a tune")
    (request,) = read(line(sound | {"text": None}, {"type": "text", "text": "表" * 8}))
    assert (request.items[0].kind, request.items[0].seconds, request.text_tokens) == ("audio", 1.5, 6)
    assert request.body["messages"][0]["content"][0]["input_audio"] == sound["input_audio"]


def test_tools_and_their_calls_count_as_text(read):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": "a" * 400}}]}
    body = {"messages": [call], "tools": [{"function": {"description": "b" * 800}}]}
    assert read(json.dumps(body))[0].text_tokens == pytest.approx(300, abs=20)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "\n\n"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    assert read(f"{line(TEXT)}{newline}" * 2, encoding) == read(f"{line(TEXT)}\n{line(TEXT)}")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n", "holds no requests"),
        (line(TEXT) + "\n{", "jsonl:2: "),
        ('{"prompt": "Hi"}', "`messages`"),
        (line(image("gone.png")), r"gone\.png is not a file"),
        (line(image("trace.jsonl")), "not a readable image"),
        (line(TEXT, timestamp=1) + "\n" + line(TEXT), "every line has a timestamp"),
        ('{"a":' + "[" * 100_000, "jsonl:1: "),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named(read, text, complaint):
    with pytest.raises(UserError, match=complaint):
        read(text)


KEYS = st.sampled_from(["type", "text", "image_url", "video_url", "url"])
LEAVES = KEYS | st.sampled_from([None, 1, "data:", "data:,a", "file:", "file://[", "\0", "a b.jpg", ""])


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["image_url", "video_url", "text"]), LEAVES | st.dictionaries(KEYS, LEAVES, max_size=2))
def test_any_part_is_read_or_refused(read, kind, value):
    try:
        (request,) = read(line({"type": kind, kind: value}))
    except UserError as error:
        assert "trace.jsonl:1: " in str(error)
    else:
        assert len(request.items) == (kind != "text")
