"""Do the messages of ordinary conversations get through?"""

from collections.abc import Callable

from mmref.tools.endpoint import Body
from mmref.tools.verify.answers import Answer
from mmref.tools.verify.probes.caches import expect_miss
from mmref.tools.verify.session import READ, Failure, Session, Untestable, after_tool_call, message

# LLaVA and SmolVLM, Qwen, Llama, Gemma, Pixtral, InternVL, Kimi.
PLACEHOLDERS = ("<image>", "<|image_pad|>", "<|image|>", "<start_of_image>", "[IMG]", "<IMG_CONTEXT>", "<|media_pad|>")


async def text_only(s: Session) -> None:
    question = f"Name {s.random.randrange(2, 100)} animals."
    with s.case("a list of parts"):
        await s.ask(question)
    with s.case("a string"):
        body = s.body() | {"messages": [{"role": "user", "content": question}]}
        if (answer := await s.send(body, repr(question))).reply.error:
            raise Failure(answer.reply.error, answer)


async def placeholders(s: Session) -> None:
    card = (await s.control()).cards[0]
    histories: dict[str, Callable[[str], list[Body]]] = {
        "user": lambda text: [message("user", text), message("assistant", "Noted.")],
        "assistant": lambda text: [message("user", "Hello."), message("assistant", text)],
        "tool": lambda text: [*after_tool_call(text), message("assistant", "Noted.")],
    }

    async def ask(role: str, *typed: str) -> Answer:
        # No tokeniser joins a digit to punctuation, so a control token counts as one token, just as a comma does.
        return await s.send(s.body(card.part, READ, history=histories[role](f"1{'1'.join(typed)}1"), max_tokens=1))

    async def check(role: str, typed: tuple[str, ...]) -> None:
        plain, answer = await ask(role, *"," * len(typed)), await ask(role, *typed)
        if plain.reply.error:
            raise Untestable(f"the conversation is refused even without a placeholder: {plain.reply.error}")
        what = typed[0] if len(typed) == 1 else "a placeholder"
        if answer.reply.error:
            raise Failure(f"typing {what} gets {answer.reply.error}", plain, answer)
        added = answer.prompt_tokens - plain.prompt_tokens
        if added > sum(map(len, typed)):
            raise Failure(f"{what} adds {added} tokens, so it took an image's place", plain, answer)
        if plain.prompt_tokens and added <= 0 and role == "user":  # templates may leave the other turns out
            raise Failure(f"{what} became a control token, or was removed", plain, answer)

    with s.case("user text"):
        for placeholder in PLACEHOLDERS:
            await check("user", (placeholder,))
    for role in ("assistant", "tool"):
        with s.case(f"{role} text"):
            await check(role, PLACEHOLDERS)


async def tool_pictures(s: Session) -> str:
    a, b = (await s.sighted()).cards[:2]
    short = await s.send(s.body(READ, history=after_tool_call("Done."), max_tokens=1))
    if short.reply.error:
        raise Untestable(f"the endpoint takes no tool messages: {short.reply.error}")
    long = await s.ask(READ, history=after_tool_call("Done, and here is what I found."), max_tokens=1)
    if short.prompt_tokens == long.prompt_tokens != 0:
        raise Untestable("the model's chat template leaves tool messages out")
    first, second = [await s.ask(READ, history=after_tool_call("Done.", card.part)) for card in (a, b)]
    if first.prompt_tokens == short.prompt_tokens != 0 and not s.differ(first, second):
        raise Failure("the image adds no tokens, and does not change the answer", short, first, second)
    await expect_miss(s, first, a.word, second)
    return "an image that a tool returns reaches the model"
