"""Does generation survive the hand-off from prefill to decode?"""

from collections import Counter

from mmref.tools.verify.answers import Answer, gap, lead_over_runner_up, top
from mmref.tools.verify.session import DESCRIBE, Failure, Piece, Session, Untestable

# Ids that end an answer in some vocabularies and exist in all. An id past the end can crash an engine.
LIKELY_EOS = (2, 1, 106)
PENALTY = 2.0
HOT = {"temperature": 1.5, "top_p": 1, "max_tokens": 8}


async def _prompt(s: Session) -> list[Piece]:
    try:
        return [(await s.control()).cards[0].part, DESCRIBE]
    except Untestable:
        return ["Describe a garden."]


def _generated(answer: Answer) -> int | None:
    return answer.reply.usage.completion_tokens if answer.reply.usage else None


def _near_tie(s: Session, one: Answer, other: Answer) -> bool:
    """Whether a difference in text may come from a fork that rounding decided."""
    pairs = zip(one.choice.tokens, other.choice.tokens, strict=False)
    return any(a.token != b.token for a, b in pairs) and not s.differ(one, other)


async def first_token(s: Session) -> None:
    prompt = await _prompt(s)
    await s.ask(*prompt, max_tokens=1)  # so that all below are cache hits, and round alike
    whole = await s.ask(*prompt)
    if len(whole.text.strip()) < 2 or (_generated(whole) or 3) < 3:
        raise Untestable("the model's answer is too short")

    async def steady(other: Answer) -> None:
        if _near_tie(s, whole, other) or (await s.again(whole)).text != whole.text:
            raise Untestable("the answer's first tokens vary from run to run")

    for limit in (1, 2):
        with s.case(f"max_tokens={limit}"):
            cut = await s.ask(*prompt, max_tokens=limit)
            if _generated(cut) not in (limit, None) or len(cut.choice.tokens) > limit:
                raise Failure(f"{max(_generated(cut) or 0, len(cut.choice.tokens))} tokens came back", cut)
            if cut.choice.finish_reason != "length":
                raise Failure(f"finish_reason is {cut.choice.finish_reason!r}, not 'length'", cut)
            if not whole.text.startswith(cut.text.rstrip("\ufffd")) or cut.text == whole.text:
                await steady(cut)
                raise Failure("the text is not the start of the longer answer", whole, cut)
            spelt = "".join(token.token or "" for token in cut.choice.tokens).strip()
            if spelt.isascii() and spelt.replace(" ", "").isalnum() and spelt != cut.text.strip():
                raise Failure(f"the text is not what its tokens spell, {spelt!r}", cut)

    with s.case("a stop string first"):
        stop = whole.text.strip()[0]
        stopped = await s.offer(*prompt, stop=[stop])
        if stopped.text.strip() or stopped.choice.finish_reason != "stop":
            if stop not in stopped.text:
                await steady(stopped)
            raise Failure(f"the answer goes on past {stop!r}, or does not end with 'stop'", whole, stopped)

    with s.case("EOS first"):
        for token in LIKELY_EOS if s.eos_token_id is None else (s.eos_token_id,):
            forced = await s.offer(*prompt, logit_bias={str(token): 100}, max_tokens=3)
            if forced.choice.finish_reason == "stop" and not forced.text.strip():
                if (_generated(forced) or 0) > 1:
                    raise Failure(
                        f"{_generated(forced)} tokens were generated, where the first ends the answer", forced
                    )
                return
        raise Untestable("needs --eos-token-id, an id that ends this model's answers")


async def sampling(s: Session) -> None:
    prompt = await _prompt(s)
    greedy = await s.ask(*prompt)
    samples: list[Answer] = []

    with s.case("seed"):
        repeats = []
        for seed in s.random.sample(range(1, 1 << 31), 3):
            samples.append(await s.offer(*prompt, seed=seed, **HOT))
            repeats.append(await s.again(samples[-1]))
        if len({answer.text for answer in samples + repeats}) == 1:
            raise Untestable("the endpoint gives one answer whatever the seed")
        if all(one.text != other.text for one, other in zip(samples, repeats, strict=True)):
            if not _steady_enough(samples, repeats):
                raise Untestable("the logprobs vary from run to run, so samples may too")
            raise Failure("three seeds each gave two different answers", samples[0], repeats[0])
    varied = len({answer.text for answer in samples}) > 1

    with s.case("temperature"):
        later = [token for answer in samples if answer.has_logprobs for token in answer.choice.tokens[1:]]
        if not (varied and later):
            raise Untestable("it takes logprobs, and samples that vary")
        if all(lead_over_runner_up(token) >= 0 for token in later):
            if sum(token.logprob or 0 for token in later) > -8:  # the log of that happening by chance, at most
                raise Untestable("the model is too sure of its tokens")
            raise Failure("the first token is sampled, and every later one is the likeliest", *samples)

    with s.case("n=3"):
        several = await s.offer(*prompt, n=3, **HOT)
        if len(several.reply.choices) != 3 or not all(choice.finish_reason for choice in several.reply.choices):
            raise Failure(f"{sum(bool(c.finish_reason) for c in several.reply.choices)} choices came back", several)
        if len({each.text for each in samples}) == 3 and _copies(several) and _copies(await s.again(several)):
            raise Failure("the choices are copies, though separate samples differ", *samples[:2], several)

    with s.case("logprobs"):
        if not greedy.choice.tokens:
            raise Untestable("the endpoint offers none")
        expected = (_generated(greedy) or 0) - (greedy.choice.finish_reason == "stop")  # some leave EOS out
        if (given := sum(token.logprob is not None for token in greedy.choice.tokens)) < expected:
            raise Failure(f"{given} of {expected} tokens have one", greedy)

    with s.case("penalties"):
        # A negative penalty rewards repeats, and so shows in an answer that has none.
        plain = await s.ask(*prompt, max_tokens=24)
        if not (showing := [each for each in (PENALTY, -PENALTY) if _must_show(each, plain, s.tolerance)]):
            raise Untestable("it takes logprobs to know that a penalty must change the answer")
        penalised = await s.offer(*prompt, max_tokens=24, frequency_penalty=showing[0], presence_penalty=showing[0])
        if penalised.text == plain.text:
            raise Failure("they outweigh a token's lead, and yet the answer is as it was", plain, penalised)


def _copies(answer: Answer) -> bool:
    return len({choice.text for choice in answer.reply.choices}) == 1


def _steady_enough(samples: list[Answer], repeats: list[Answer]) -> bool:
    gaps = [gap(one, other) for one, other in zip(samples, repeats, strict=True)]
    return any(found is None or found.drift < 0.01 for found in gaps)


def _must_show(penalty: float, plain: Answer, tolerance: float) -> bool:
    """Whether frequency and presence penalties of this size would put another token first at some position."""
    seen: Counter[str | None] = Counter()
    for position in plain.choice.tokens:
        scores = {
            token: logprob - penalty * (seen[token] + (token in seen)) for token, logprob in top(position).items()
        }
        if position.token in scores and max(scores.values()) > scores[position.token] + tolerance:
            return True
        if position.token and "\ufffd" not in position.token:  # many different tokens are spelt as that, or as nothing
            seen[position.token] += 1
    return False


async def streaming(s: Session) -> None:
    prompt = await _prompt(s)
    whole = await s.ask(*prompt)
    streamed = await s.ask(*prompt, stream=True, stream_options={"include_usage": True})
    with s.case("usage"):
        if not streamed.prompt_tokens:
            raise Failure("the stream has none, though include_usage asks for it", streamed)
        if streamed.prompt_tokens != whole.prompt_tokens:
            raise Failure(f"{streamed.prompt_tokens} prompt tokens, not {whole.prompt_tokens}", whole, streamed)
    with s.case("media tokens"):
        await s.sighted()
        blind = await s.offer(DESCRIBE, max_tokens=1)
        if whole.prompt_tokens and (cost := whole.prompt_tokens - blind.prompt_tokens) < 4:
            raise Failure(f"usage counts {cost} tokens for an image that the model sees", blind, whole)
    with s.case("text"):
        if not streamed.choice.finish_reason:
            raise Failure("the stream ends without a finish_reason", streamed)
        if streamed.text.strip() != whole.text.strip():
            if _near_tie(s, whole, streamed) or (await s.again(whole)).text != whole.text:
                raise Untestable("the answer varies from run to run")
            raise Failure("the stream's text is not the whole answer's", whole, streamed)
