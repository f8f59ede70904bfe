"""Chat records: their usual forms, and which of their tokens the assistant wrote."""

import bisect
import json
import re
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from fp8dist.launch.data import words
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.data.formats import SURROGATE
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import JobError
from fp8dist.text import one_line

Message = dict[str, Any]

EXTRAS = ("system", "tools")
"""Fields beside a conversation that belong to it."""
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
# Characters for private use, so that no real answer begins or ends as this one does.
_STAND_IN = {"role": "assistant", "content": "\U0010fffc\U0010fffd"}
# Some templates print the date, and a run's tokens must be the same on the day that it resumes.
_TODAY = date(2025, 1, 1)


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]
    """The messages to train on."""
    tools: Any


def is_in(record: dict[str, Any]) -> bool:
    """Whether a record has one of the usual forms."""
    return bool({"messages", "conversations"} & {*record}) or {"prompt", "completion"} <= {*record}


def other_form(record: dict[str, Any]) -> Any:
    """The turns of a ShareGPT record, or of a prompt and its completion."""
    if "conversations" in record:
        return record["conversations"]
    prompt, completion = (
        value if are_turns(value) else [{"role": role, "content": value}]
        for role, value in (("user", record["prompt"]), ("assistant", record["completion"]))
    )
    return [*(turn | {"weight": 0} for turn in prompt), *completion]


def are_turns(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def parse(
    turns: list[Message], record: dict[str, Any], path: str, place: str, findings: Findings
) -> Conversation | None:
    """The conversation in the form that templates take, or `None` if a turn of it is null."""
    messages = [_message(turn, path + place) for turn in turns]
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": record["system"]}, path + place))
    if any("content" not in message for message in messages):
        findings.add("null", place)
        return None
    answers = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not answers:
        findings.add("no answer", place)
    tools = record.get("tools") or None
    if isinstance(tools, str):  # tables hold them as JSON
        with suppress(ValueError):
            tools = json.loads(tools)
    whole, cuts = SURROGATE.subn("", json.dumps([messages, tools], ensure_ascii=False, default=str))
    if cuts:
        findings.add("cut", place)
        messages, tools = json.loads(whole)
    return Conversation(messages, answers, tools)


def _message(turn: Message, where: str) -> Message:
    # In a table every message has every key, with null for those that it lacks.
    renamed = {"from": "role", "value": "content"}
    message = {renamed.get(key, key): value for key, value in turn.items() if value is not None}
    role = str(message.get("role")).lower()
    message["role"] = _SHAREGPT_ROLES.get(role, role)
    if message["role"] not in _ROLES:
        problem = f"unknown role {role!r:.40}" if role != "none" else "a message has no role"
        raise JobError(f"{where}: {problem}. Use one of {', '.join(_ROLES)}.")
    if message.get("tool_calls"):
        message.setdefault("content", "")
    content = message.get("content", "")
    if are_turns(content) and all(isinstance(part.get("text"), str) for part in content):
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise JobError(f"{where}: a message's content must be text, not {content!r:.60}.")
    return message


class Template:
    """Renders conversations with a tokenizer's chat template, and finds the answers in the text.

    Few templates mark the answers, and some rewrite earlier turns as a conversation grows. So an
    answer is whatever changes in the whole text when a stand-in takes its place.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        question = [{"role": "user", "content": "a"}]
        self.has_prompt = self._render(question, None, prompt=True) != self._render(question, None)
        example = self._render([*question, _STAND_IN], None)
        after_answer = example.partition(_STAND_IN["content"])[2].split()[:1]
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        choices = "|".join(map(re.escape, [*added, *after_answer])) or "(?!)"
        self.end_token = re.compile(rf"\s*(?:{choices})")

    def render(self, conversation: Conversation) -> tuple[str, list[range]]:
        """The text, and the characters of each answer with its end token."""
        messages, tools = conversation.messages, conversation.tools
        text, answers = self._render(messages, tools), []
        for index in conversation.answers:
            other = self._render([*messages[:index], _STAND_IN, *messages[index + 1 :]], tools)
            if _STAND_IN["content"] not in other:  # the template leaves this turn out
                continue
            start = _shared(text, other)
            stop = len(text) - _shared(text[start:][::-1], other[::-1])
            # The model writes all that follows the prompt, such as the tag that opens a thought.
            if self.has_prompt and index:
                prompt = self._render(messages[:index], tools, prompt=True)
                start = min(start, len(prompt)) if text.startswith(prompt) else start
            if end := self.end_token.match(text, stop):
                stop = end.end()
            elif not text[stop:].strip():  # without an end token, the model would never stop
                text += self.tokenizer.eos_token or ""
                stop = len(text)
            answers.append(range(start, stop))
        return text, answers

    def encode(self, conversation: Conversation) -> Words:
        """The tokens, of which those that overlap an answer are targets."""
        text, answers = self.render(conversation)
        encoding = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        starts, stops = np.array(encoding.offsets, int).reshape(-1, 2).T
        tokens: Words = np.array(encoding.ids, words.DTYPE) | words.NO_TARGET
        for answer in answers:
            tokens[(stops > answer.start) & (starts < answer.stop)] &= ~words.NO_TARGET
        return tokens

    def _render(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                strftime_now=_TODAY.strftime,
            )
        except Exception as error:  # a template is a program, and can raise anything
            reason = one_line(error, 200)
            raise JobError(
                f"the chat template failed ({reason}). Correct the data, or set data.chat_template."
            ) from None
        return text


def _shared(one: str, other: str) -> int:
    """How many characters two texts share at their start."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda n: one[:n] != other[:n])
