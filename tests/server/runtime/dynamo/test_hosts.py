"""E, P and D on three hosts that share only a switch, with the frontend and etcd on a fourth."""

import re
import shutil
import signal
import time
from contextlib import ExitStack
from itertools import count

import pytest

from mmref.maintain.testbed.media import blotches
from mmref.maintain.testbed.server import wait_until
from tests.server.runtime.dynamo.hosts import EXAMPLES, OWN_MEMORY, Client, Host, require

pytestmark = pytest.mark.slow

NETWORK = "10.0.0"
PARTS = ("encode", "prefill", "decode")
LONG = {"max_tokens": 1800, "ignore_eos": True, "logprobs": False, "top_logprobs": None, "nvext": None}
SEEDS = count(100)
FRONTEND_SECONDS, PEER_SECONDS, LEASE_SECONDS = 10, 20, 40


def new_talk():
    return [blotches(next(SEEDS)), "What is this?"]


class Site(ExitStack):
    def __init__(self, model):
        super().__init__()
        self.model, self.hosts, self.programs = model, {}, {}
        self.head = self.enter_context(Host())
        # With no address of its own, a bridge takes one from a port, and cutting that port would cut off the frontend.
        self.head.run("ip", "link", "add", "eth1", "up", "address", "02:00:00:00:00:01", "type", "bridge")
        self.head.run("ip", "address", "add", f"{NETWORK}.1/24", "dev", "eth1")
        self.frontend = self._launch(self.head, "frontend")

    def _launch(self, host, *arguments):
        script = [*OWN_MEMORY, EXAMPLES / "host.sh", *arguments]
        limits = {"DYN_HTTP_BACKEND_STREAM_TIMEOUT_SECS": FRONTEND_SECONDS, "ETCD_LEASE_TTL": LEASE_SECONDS}
        return host.start(*script, MODEL=self.model, HEAD=f"{NETWORK}.1", INTERFACE="eth1", UCX_TLS="tcp", **limits)

    def address(self, name):
        return f"{NETWORK}.{list(self.hosts).index(name) + 2}"

    def start(self, name):
        """`name` is a part, with a digit after it for a replica."""
        if name not in self.hosts:
            host = self.hosts[name] = self.enter_context(Host(beside=self.head))
            self.head.run("ip", "link", "add", name, "type", "veth", "peer", "name", "eth1", "netns", host.pid)
            host.run("ip", "address", "add", f"{self.address(name)}/24", "dev", "eth1")
            host.run("ip", "link", "set", "eth1", "up")
            self.plug(name)
        flags = ("--dtype", "float32", "--peer-timeout", PEER_SECONDS)
        self.programs[name] = self._launch(self.hosts[name], name.rstrip("2"), *flags)

    def join(self, name):
        self.start(name)
        self.programs[name].wait_for("is serving")
        worker = re.search(r"worker \S+(?= is serving)", self.programs[name].log)[0]
        self.programs["prefill"].wait_for(f"{worker} has joined")

    def plug(self, name):
        self.head.run("ip", "link", "set", name, "up", "master", "eth1")

    def cut(self, name):
        """At the switch, so that packets vanish and neither end is told."""
        self.head.run("ip", "link", "set", name, "nomaster")

    def kill(self, name):
        self.programs[name].signal(signal.SIGKILL)
        self.programs[name].process.wait(60)

    def metrics(self, name):
        return self.head.metrics(f"{self.address(name)}:8081")

    def wait_until_idle(self):
        for name, program in self.programs.items():
            if program.process.poll() is None:
                self.head.wait_until_idle(f"{self.address(name)}:8081")


@pytest.fixture(scope="module")
def site(tiny):
    require(*OWN_MEMORY, "ip", "link", "add", "eth1", "type", "bridge")
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    with Site(tiny("smolvlm")) as site:
        for part in PARTS:
            site.start(part)
        site.client = Client(site.head, site.frontend, *site.programs.values())
        yield site


@pytest.fixture
def resumes(site, oracle):
    def check():
        wait_until(lambda: time.sleep(0.5) or site.client.post(new_talk()).is_success, 240)
        oracle("smolvlm").expect(talk := new_talk()).check(site.client.ask(talk))
        site.wait_until_idle()

    return check


def interrupted(site, talk, fault):
    """The events of a long answer, with `fault` in the middle of it."""
    events = []
    for event in site.client.events(talk, **LONG):
        events.append(event)
        if len(events) == 5:
            fault()
    return events


def text_of(events):
    return "".join(event["choices"][0]["delta"].get("content") or "" for event in events)


def test_tensors_cross_the_network(site, oracle):
    def sent(name):
        return int(site.hosts[name].run("awk", "/eth1:/ {print $10}", "/proc/net/dev"))

    before = {name: sent(name) for name in PARTS}
    answer = site.client.ask(talk := new_talk())
    oracle("smolvlm").expect(talk).check(answer)
    embeddings, kv = answer["timings"]["transfers"]
    assert sent("encode") - before["encode"] > embeddings["bytes"] > 0
    assert sent("prefill") - before["prefill"] > kv["bytes"] > 0


def test_hanging_up_stops_the_decode_worker(site):
    def decoded():
        return site.metrics("decode")["mmref_decode_tokens_total"]

    before = decoded()
    for number, _ in enumerate(site.client.events(new_talk(), **LONG)):
        if number == 5:
            break
    wait_until(lambda: decoded() > before)  # a worker's metrics lag, so it could look idle from before the request
    site.wait_until_idle()
    assert decoded() - before < LONG["max_tokens"] - 1


@pytest.mark.parametrize("fault", ["kill", "cut"])
@pytest.mark.parametrize("part", PARTS)
def test_losing_the_only_worker_of_a_stage_is_an_error_until_it_is_back(site, resumes, part, fault):
    if part == "encode":
        getattr(site, fault)(part)
    else:
        error = interrupted(site, new_talk(), lambda: getattr(site, fault)(part))[-1]["error"]
        assert error["code"] == (504 if (part, fault) == ("prefill", "cut") else 503), error
    response = site.client.post(new_talk())
    assert response.status_code in ((404, 503) if part == "prefill" else (503,)), response.text
    if part == "encode":
        site.client.ask(["Text needs no encoder."])
    site.start(part) if fault == "kill" else site.plug(part)
    resumes()


def test_a_worker_that_was_cut_off_until_etcd_dropped_it_joins_again(site, resumes):
    site.cut("decode")
    wait_until(lambda: ".decode-" not in site.head.http.get("/health").text)
    site.plug("decode")
    site.programs["decode"].wait_for("so it starts again")
    resumes()


def test_a_pause_is_not_taken_for_a_cut_link(site):
    def pause():
        site.programs["decode"].signal(signal.SIGSTOP)
        time.sleep(FRONTEND_SECONDS + 3)
        site.programs["decode"].signal(signal.SIGCONT)

    assert interrupted(site, new_talk(), pause)[-1]["choices"][0]["finish_reason"] == "length"


def test_encoders_share_images_by_their_hash_and_one_may_leave(site, resumes):
    site.join("encode2")
    talks = [new_talk() for _ in range(16)]

    def encoders():
        timelines = [site.client.ask(talk, max_tokens=1)["timings"]["timeline"] for talk in talks]
        return [span["worker"] for timeline in timelines for span in timeline if span["stage"] == "encode"]

    first = encoders()
    assert len(set(first)) == 2
    assert encoders() == first
    site.kill("encode2")
    assert len(set(encoders())) == 1
    resumes()


@pytest.mark.parametrize("part", ["decode", "prefill"])
def test_a_replica_takes_over_from_a_worker_that_is_killed(site, resumes, part):
    talk = new_talk()
    whole = text_of(site.client.events(talk, **LONG))
    site.start(replica := f"{part}2") if part == "prefill" else site.join(replica := f"{part}2")
    site.programs[replica].wait_for("is serving")
    killed = []

    def kill_the_busy_one():
        gauge = "mmref_kv_pages_in_use" if part == "decode" else "mmref_requests_in_flight"
        killed.extend(wait_until(lambda: [name for name in (part, replica) if site.metrics(name)[gauge]]))
        site.kill(*killed)

    def one_prefill_worker_is_listed():
        """Until a dead one's lease ends, the frontend tries it again every few seconds."""
        return [each["component"] for each in site.head.http.get("/health").json()["instances"]].count("backend") == 1

    events = interrupted(site, talk, kill_the_busy_one)
    if part == "decode":
        assert text_of(events) == whole
    else:  # the prefill worker runs the request's pipeline, so that request ends with it
        assert events[-1]["error"]["code"] == 503
        wait_until(one_prefill_worker_is_listed)
    resumes()
    if killed == [part]:
        site.start(part)
        site.programs[part].wait_for("is serving")
        site.kill(replica)
        wait_until(lambda: part == "decode" or one_prefill_worker_is_listed())
        resumes()


def test_sigterm_lets_an_answer_finish(site, resumes):
    decode = site.programs["decode"]
    (worker,) = decode.process.children()
    events = interrupted(site, new_talk(), worker.terminate)
    assert events[-1]["choices"][0]["finish_reason"] == "length"
    assert decode.process.wait(60) == 0
    site.start("decode")
    resumes()
