"""Finds what the assistant wrote in a rendered conversation, and checks it."""

import bisect
import re
from contextlib import suppress
from typing import NamedTuple

from fp8dist.launch.data import anchors
from fp8dist.launch.data.anchors import Located, Twin
from fp8dist.launch.data.conversations import Conversation, Message
from fp8dist.launch.data.endings import Endings
from fp8dist.launch.data.template import QUESTION, Template, shared
from fp8dist.launch.job import JobError

_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_NO_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\s*")
_STAND_IN = {"role": "assistant", "content": "\U0010fffc\U0010fffd"}


class Reading(NamedTuple):
    """How answers are found under one template."""

    template: Template
    endings: Endings
    uses_marks: bool
    is_verbatim: bool


class Finder:
    """Finds the answers of one conversation, in any rendering of its twin.

    An answer begins where the generation prompt ends, and ends as it would as the last turn. Both
    are rendered from the few messages before it, so that the time is linear in the turns.
    """

    def __init__(self, reading: Reading, conversation: Conversation, prefix: str) -> None:
        self.reading, self.options = reading, conversation.options
        self.twin = Twin(conversation, prefix)
        self.roles = [*map(_role, conversation.messages)]
        self.users = [at for at, role in enumerate(self.roles) if role == "user"]
        self.assistants = [at for at, role in enumerate(self.roles) if role == "assistant"]
        others = (at for at, role in enumerate(self.roles) if role not in ("system", "developer"))
        self.system = range(next(others, 0))

    def render(self, messages: list[Message], *, prompt: bool = False) -> Located:
        marks = self.twin.prefix if self.reading.uses_marks else None
        render = self.reading.template.render
        text = render(messages, self.twin.tools, self.options, prompt=prompt, marks=marks)
        return self.twin.locate(text)

    def missing(self, whole: Located, index: int) -> list[anchors.Anchor]:
        """What the text lacks of a message."""
        return [self.twin.anchors[n] for n in self.twin.of[index] if n not in whole.at]

    def context(self, index: int) -> list[int]:
        """The messages that must come before an answer. A template may forget older ones."""
        before = bisect.bisect_left(self.assistants, index)
        since = self.assistants[before - 1] + 1 if before else len(self.system)
        return [*self.system, *range(since, index)]

    def targets(self, whole: Located, answers: list[int]) -> dict[int, list[range]]:
        """The characters of those answers that the text has whole, and after their context."""
        marked = self._marked(whole) if self.reading.uses_marks else {}
        found = {}
        for index in answers:
            if any(self.missing(whole, one) for one in (index, *self.context(index))):
                continue
            if self._is_right(whole, index, marked.get(index, [])):
                found[index] = marked[index]
            elif (span := self.span(whole, index)) and self._is_right(whole, index, [span]):
                found[index] = [span]
        return found

    def span(self, whole: Located, index: int) -> range | None:
        """The characters that the model would write for an answer, unchecked."""
        window = self._window(whole, index)
        if len(window) < index:  # a template may need more than its usual few messages
            with suppress(JobError):
                if span := self._span(whole, index, window):
                    return span
        return self._span(whole, index, self.twin.messages[:index])

    def _span(self, whole: Located, index: int, window: list[Message]) -> range | None:
        own = [(whole.at[n], n) for n in self.twin.of[index] if n in whole.at]
        if self.users[:1] and self.users[0] < index:
            start = self._start(whole, window, index)
        elif own:  # a greeting, which no prompt asks for
            start = min(own)[0] - self.twin.anchors[min(own)[1]].tags
            window.append(QUESTION)
        else:
            return None
        start = min([start, *(at for at, _ in own)])
        last = self.render([*window, self.twin.messages[index]])
        at, written = _tail(whole, last)
        if not last.text.endswith(whole.text[start:at] + written):
            return None  # the text has something there that the model would not write
        endings = self.reading.endings
        stop = endings.end_of(whole.text, at, written)
        if stop is None and not own:  # it is empty, and the last turn would add an empty thought
            stop = endings.end_of(whole.text, start, endings.ending)
        return None if stop is None else range(start, stop)

    def is_own(self, whole: Located, index: int, span: range) -> bool:
        """Whether no other message has an anchor inside the span."""
        first = bisect.bisect_right(whole.found, span.start, key=lambda pair: pair[1])
        last = bisect.bisect_left(whole.found, span.stop, key=lambda pair: pair[1])
        inside = (self.twin.anchors.get(number) for number, _ in whole.found[first:last])
        return all(anchor is None or anchor.message == index for anchor in inside)

    def _start(self, whole: Located, window: list[Message], index: int) -> int:
        at, tail = _tail(whole, self.render(window, prompt=True))
        same = tail[: shared(tail, whole.text[at : at + len(tail)])]
        header = self.reading.endings.header
        if self.reading.is_verbatim:
            # An answer begins where another would differ, or at the prompt's end if earlier.
            after = ["user"] if self.users[-1] > index else self.roles[index + 1 : index + 2]
            later = [QUESTION | {"role": role} for role in after]
            _, other = _tail(whole, self.render([*window, _STAND_IN, *later]))
            differs = at + shared(other, whole.text[at : at + len(other)])
            return min(differs, at + len(tail)) if same == tail and not header else differs
        if same == tail:
            at += len(tail)
            return at + len(header) if header.strip() and whole.text.startswith(header, at) else at
        # The prompt opens a thought, and the text has none, or an empty one of the template's.
        at += len(_HALF_A_TAG.sub("", same))
        return empty.end() if (empty := _NO_THOUGHT.match(whole.text, at)) else at

    def _window(self, whole: Located, index: int) -> list[Message]:
        """The least that a template accepts before an answer, with an anchor near its end."""
        begin = max(index - 1, len(self.system))
        while begin > len(self.system) and (
            self.roles[begin] == "tool" or whole.at.keys().isdisjoint(self.twin.of[begin])
        ):
            begin -= 1
        asked = bisect.bisect_right(self.users, begin)
        question = {*self.users[max(0, asked - 1) : asked]} - {index}
        kept = sorted({*self.system, *question, *range(begin, index)})
        return [self.twin.messages[at] for at in kept if at < index]

    def _is_right(self, whole: Located, index: int, spans: list[range]) -> bool:
        """The spans follow the answer's context, and hold all of it and nothing of others."""
        if not spans:
            return False
        twin, before = self.twin, (anchors.TOOLS, *self.context(index))
        if any(whole.at.get(n, 0) > spans[0].start for one in before for n in twin.of[one]):
            return False
        if not all(any(s.start <= whole.at[n] <= s.stop for s in spans) for n in twin.of[index]):
            return False
        return all(self.is_own(whole, index, span) for span in spans)

    def _marked(self, whole: Located) -> dict[int, list[range]]:
        """The spans between generation marks, by the message that they belong to."""
        spans: dict[int, list[range]] = {}
        start, stop, seen, inside, owner = 0, -1, anchors.TOOLS, None, anchors.TOOLS
        for number, at in whole.found:
            if number == anchors.OPENS:
                start, inside = at, None
            elif number == anchors.CLOSES and at > start:
                if inside is not None:
                    owner = inside
                elif start != stop:  # it has no text of a message, and continues no other span
                    following = bisect.bisect_left(self.assistants, seen)
                    owner = self.assistants[min(following, len(self.assistants) - 1)]
                spans.setdefault(owner, []).append(range(start, stop := at))
            elif number in self.twin.anchors and whole.at[number] == at:
                seen = inside = self.twin.anchors[number].message
        return spans


def _role(message: Message) -> str:
    """Qwen's templates also take a tool's result as a user's turn, between these tags."""
    is_result = message["role"] == "user" and message["content"].startswith("<tool_response>")
    return "tool" if is_result else str(message["role"])


def _tail(whole: Located, part: Located) -> tuple[int, str]:
    """Where the last anchor of `part` stands in `whole`, and what follows it in `part`."""
    in_both = [(at, whole.at[number]) for number, at in part.at.items() if number in whole.at]
    in_part, in_whole = max(in_both, default=(0, 0))
    return in_whole, part.text[in_part:]
