"""From conversations to the examples that a job trains on: a text, and the answers in it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fp8dist.launch.data import anchors, words
from fp8dist.launch.data.anchors import Located
from fp8dist.launch.data.answers import Finder, Reading
from fp8dist.launch.data.conversations import Conversation
from fp8dist.launch.data.documents import Piece
from fp8dist.launch.data.encoding import Encoded, Encoder
from fp8dist.launch.data.endings import Endings
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.data.template import ANSWER, QUESTION, Template, source_for
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import JobError
from fp8dist.launch.model import hub

NO_TEMPLATE = (
    "the tokenizer has no chat template. Name a Jinja file in data.chat_template, or an instruct "
    "model in data.tokenizer."
)
_FIXES = {
    "reasoning": "Move it into the content between tags of your choice, remove it from the data",
    "tool call": "Remove such conversations",
    "text": "Remove it from the data",
}


class Example(NamedTuple):
    text: str
    targets: list[range]


class Skipped(Exception):
    """A conversation is left out, as this kind of finding."""


class Examples:
    """Makes examples with a tokenizer's chat template. For `is_verbatim`, see `Rules`."""

    def __init__(self, tokenizer: Any, *, is_verbatim: bool = False) -> None:
        self.tokenizer, self.is_verbatim = tokenizer, is_verbatim
        self._readings: dict[str, Reading] = {}

    def of(
        self, conversation: Conversation, check: Callable[[str], None] = lambda _: None
    ) -> Iterator[Example]:
        """One example, or several if the template drops from a turn once others follow it.

        `check` sees each text before the work on it, and can raise `Skipped`.
        """
        if not self.tokenizer.chat_template:
            yield self._without_template(conversation)
            return
        source = source_for(self.tokenizer, conversation.tools)
        if (reading := self._readings.get(source)) is None:
            reading = self._readings[source] = self._read(source, conversation.options)
        conversation = self._as_served(reading, conversation)
        messages, tools, options = conversation.messages, conversation.tools, conversation.options
        waiting, count, finder = conversation.answers, len(messages), None
        while waiting:
            check(text := reading.template.render(messages[:count], tools, options))
            if finder is None or finder.twin.prefix in text:
                finder = Finder(reading, conversation, anchors.unused_prefix(text))
            whole = finder.render(finder.twin.messages[:count])
            if whole.text != text:
                raise Skipped("unchecked")
            found = finder.targets(whole, waiting)
            # What follows an answer may be why the text lacks some of it.
            if waiting[-1] not in found and waiting[-1] == count - 1:
                yield self._ended(reading, _after_prompt(finder, conversation, whole, count - 1))
                waiting = waiting[:-1]
            if found:
                spans = [span for spans in found.values() for span in spans]
                yield self._ended(reading, Example(text, spans))
            waiting = [index for index in waiting if index not in found]
            count = waiting[-1] + 1 if waiting else 0

    def _read(self, source: str, options: dict[str, Any]) -> Reading:
        template = Template(self.tokenizer, source, options)
        if self.is_verbatim:
            template.dialect = template.dialect._replace(needs_content=True, lifts_tags=False)
        endings = Endings(template)
        reading = Reading(
            template, endings, template.has_marks and not self.is_verbatim, self.is_verbatim
        )
        if not reading.uses_marks:
            return reading
        # Marks that leave out the end of a turn would teach a model not to stop.
        messages = [*template.preamble, QUESTION, ANSWER]
        probe = Conversation(messages, [last := len(messages) - 1], None, template.needed)
        finder = Finder(reading, probe, anchors.unused_prefix(source))
        whole = finder.render(finder.twin.messages)
        marked, span = finder.targets(whole, [last]).get(last), finder.span(whole, last)
        is_whole = whole.text == template.attempt([QUESTION, ANSWER])
        has_end = marked and span and marked[-1].stop >= span.stop
        return reading._replace(uses_marks=bool(is_whole and has_end))

    def _as_served(self, reading: Reading, conversation: Conversation) -> Conversation:
        """As a request to a server would have its tools and its switch for thinking."""
        tools = conversation.tools
        if tools and not (isinstance(tools, list) and all(isinstance(t, dict) for t in tools)):
            raise JobError(f"tools must be a list of objects, not {tools!r:.60}.")
        if tools and not self.is_verbatim:
            tools = [{"type": "function", "function": t} if "name" in t else t for t in tools]
        if_lost = self.is_verbatim or reading.uses_marks
        options = reading.template.with_thinking(conversation, if_lost=if_lost)
        return conversation._replace(tools=tools, options=options)

    def _ended(self, reading: Reading, example: Example) -> Example:
        """Adds the end token where the last turn has none at which a server could stop."""
        (text, (*spans, last)), endings = example, reading.endings
        has_end = endings.can_stop() or (self.is_verbatim and endings.ending)
        is_marked = reading.uses_marks and endings.last_token(text[last.start : last.stop].rstrip())
        rest, eos = text[last.stop :].strip(), self.tokenizer.eos_token or ""
        is_closed = rest and rest == eos and not self.is_verbatim  # as Phi-3's conversations are
        if not is_closed and (has_end or is_marked or rest):
            return example
        text += "" if is_closed else eos
        return Example(text, [*spans, range(last.start, len(text))])

    def _without_template(self, conversation: Conversation) -> Example:
        if conversation.joint is None:
            raise JobError(f"this is a conversation, and {NO_TEMPLATE}")
        *before, answer = (message["content"] for message in conversation.messages)
        prompt = "".join(content + conversation.joint for content in before)
        text = prompt + answer + (self.tokenizer.eos_token or "")
        return Example(text, [range(len(prompt), len(text))])


def _after_prompt(
    finder: Finder, conversation: Conversation, whole: Located, index: int
) -> Example:
    """The prompt that a server would give, and what the model would write after it.

    For templates that drop even the last turn's reasoning, as DeepSeek-R1's does, or that show
    the system message only in a prompt, as Mistral's have.
    """
    template = finder.reading.template
    prompt = finder.render(finder.twin.messages[:index], prompt=True) if index else whole
    thought = template.thought_of(conversation.messages[index])
    if prompt.text.rstrip().endswith("</think>") or not index:
        thought = ""
    lost = [anchor for one in finder.context(index) for anchor in finder.missing(prompt, one)]
    lost += (dropped := finder.missing(whole, index))
    if lost := [anchor for anchor in lost if not (thought and anchor.part == "reasoning")]:
        at, part, _ = lost[0]
        raise JobError(
            f"the chat template leaves out the {part} of message {at + 1} ({finder.roles[at]}). "
            f"{_FIXES[part]}, or set data.chat_template to one that renders it."
        )
    span = finder.span(whole, index)
    if not (span and index and finder.is_own(whole, index, span)):
        raise Skipped("unchecked")
    if dropped and prompt.text.rstrip().endswith("<think>"):
        thought = thought.lstrip().removeprefix("<think>").lstrip("\n")
    text = prompt.text + (thought if dropped else "") + whole.text[span.start : span.stop]
    return Example(text, [range(len(prompt.text), len(text))])


def encoded(
    pieces: Iterable[Piece],
    encoder: Encoder,
    length: int,
    path: str,
    findings: Findings,
    is_verbatim: bool = False,
) -> Iterator[Encoded]:
    """The words of each example. A conversation with one of over `length` tokens is skipped."""
    tokenizer = hub.byte_tokenizer() if encoder.tokenizer is None else encoder.tokenizer
    examples, encoder = Examples(tokenizer, is_verbatim=is_verbatim), Encoder(tokenizer)
    backend = encoder.backend()
    before = [] if tokenizer.chat_template else encoder.before

    def check(text: str) -> None:
        """Looks at the start of a long text only: a tokenizer takes 100 bytes for a character."""
        size = 16 * length + 1024
        while size < len(text):
            if len(backend.encode(text[:size], add_special_tokens=False)) > 2 * length:
                raise Skipped("too long")
            size *= 2

    def encode(example: Example) -> Words:
        check(example.text)
        encoding = backend.encode(example.text, add_special_tokens=False)
        if len(before) + len(encoding) > length:
            raise Skipped("too long")
        starts, stops = np.array(encoding.offsets, int).reshape(-1, 2).T
        spans = np.array(sorted((span.start, span.stop) for span in example.targets))
        # A token is a target if it overlaps one. Some tokenizers give spaces a length of zero.
        nearest = np.searchsorted(spans[:, 1], starts, side="right")
        is_target = stops > np.append(spans[:, 0], len(example.text))[nearest]
        tokens = np.array(before + encoding.ids, words.DTYPE) | words.NO_TARGET
        tokens[len(before) :][is_target] &= ~words.NO_TARGET
        return tokens

    for conversation, place, *_ in pieces:
        assert isinstance(conversation, Conversation)
        try:
            made = [encode(example) for example in examples.of(conversation, check)]
        except Skipped as skipped:
            findings.add(str(skipped), place)
            continue
        except JobError as error:
            raise JobError(f"{path}{place}: {error}") from None
        if made[1:]:
            findings.add("by turn", place)
        yield from (Encoded(tokens, place, ends=True) for tokens in made)
