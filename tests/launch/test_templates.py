"""Each trait of published chat templates, in a small one. tests/integrations has the real ones."""

import json
from unittest import mock

import pytest
from tokenizers import processors

from fp8dist.launch.data.endings import stop_tokens
from fp8dist.launch.job import JobError
from tests.launch.chats import (
    MARKED,
    PLAIN,
    PROMPT,
    TOOLS,
    call,
    each,
    made,
    result,
    say,
    tokenizer_for,
    turns,
)

USE = [say("user", "q"), call("Oban"), result("0.4"), say("assistant", "Low.")]
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }}ARGUMENTS{% endfor %}"
THINKS = [say("user", "q"), say("assistant", "a", thinking="hm")]


def plain(content, prompt=""):
    """PLAIN, with other code for a message's content."""
    return PLAIN.replace("{{ m.content }}", content).replace(
        "assistant\n{%", f"assistant\n{prompt}{{%"
    )


def calling(arguments="{{ c.function.arguments|tojson }}", content="{{ m.content }}"):
    return plain(content + CALLS.replace("ARGUMENTS", arguments))


def shown(template, record, **how):
    return [example.shown for example in made(tokenizer_for(template), record, **how)]


def targets(template, record, **how):
    return [example.targets for example in made(tokenizer_for(template), record, **how)]


LAST_THINKS = plain(
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}"
)
NEVER_THINKS = plain("{{ m.content.split('</think>')[-1] }}", prompt="<think>\n")
CHANNELS = (
    each(
        "<b>{{ m.role }}{% if loop.last and m.thinking %}<why>{{ m.thinking }}<e><b>assistant"
        "{% endif %}<say>{{ m.content }}{{ '<done>' if loop.last and m.role != 'user' else '<e>' }}"
    )
    + "{{ '<b>assistant' if add_generation_prompt }}"
)
RESULTS_INSIDE = each(
    "{% if m.role == 'user' %}<user>{{ m.content }}<e><model>"
    "{% elif m.tool_calls %}<call>{{ m.tool_calls[0].function|tojson }}<result>"
    "{% if loop.nextitem %}{{ loop.nextitem.content }}</result>{% endif %}"
    "{% elif m.role == 'assistant' %}{{ m.content }}<e>{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        pytest.param(
            PLAIN,
            turns("é🙂", "é🙂", "", "", "<e>\n<b>assistant\n", " <b>x</b>\n"),
            "<b>user\né🙂<e>\n<b>assistant\n«é🙂<e>»\n<b>user\n<e>\n<b>assistant\n«<e>»\n"
            "<b>user\n<e>\n<b>assistant\n<e>\n<b>assistant\n« <b>x</b>\n<e>»\n",
            id="texts that are empty, repeated or like the template's",
        ),
        pytest.param(
            each("{{ '[' + m.content + ']' if m.role == 'user' else m.content|trim + ' </s>' }}"),
            turns("a", " b ", "c", "d"),
            "[a]«b </s>»[c]«d </s>»",
            id="trims, as Llama 2",
        ),
        pytest.param(
            PLAIN.replace("<e>", "<stop><e>"),
            turns("a", "b"),
            "<b>user\na<stop><e>\n<b>assistant\n«b<stop><e>»\n",
            id="two end tokens, as Cohere 2",
        ),
        pytest.param(
            each("<b>{{ m.role }}:{{ m.content }}{{ '<stop>' if loop.index > 1 }}<e>")
            + "<b>assistant:",
            turns("a", "b"),
            "<b>user:a<e><b>assistant:«b<stop><e>»<b>assistant:",
            id="always ends in a prompt",
        ),
        pytest.param(
            each("<{{ m.role }}>{{ m.content }}")
            + "{{ '<assistant>' if add_generation_prompt }}{# <user> #}",
            turns("a", "b", "c", "d"),
            "<user>a<assistant>«b<user>»c<assistant>«d</s>»",
            id="the next turn is the end, as GLM",
        ),
        pytest.param(
            each("{{ m.content }}\nEND\n"),
            turns("a", "b"),
            "a\nEND\n«b\nEND\n</s>»",
            id="ends in text",
        ),
        pytest.param(
            each("{{ m.role }}:\n{{ m.content }}\n"),
            turns("a", "b"),
            "user:\na\nassistant:\n«b\n</s>»",
            id="no end",
        ),
        pytest.param(
            PLAIN,
            [say("assistant", "<b>Hello"), *turns("a", "b")],
            "<b>assistant\n«<b>Hello<e>»\n<b>user\na<e>\n<b>assistant\n«b<e>»\n",
            id="a greeting",
        ),
        pytest.param(
            "{{ strftime_now('%d %b %Y, %-d.%m.%y') if strftime_now is defined }}" + PLAIN,
            turns("a", "b"),
            "01 Jan 2025, 1.01.25<b>user\na<e>\n<b>assistant\n«b<e>»\n",
            id="the date, as Llama 3.2",
        ),
        pytest.param(
            RESULTS_INSIDE,
            USE,
            '<user>q<e><model>«<call>{"name": "tide", "arguments": {"port": "Oban"}}<result>»'
            "0.4</result>«Low.<e>»",
            id="results inside the turn, as Gemma 4",
        ),
        pytest.param(
            CHANNELS,
            turns("a", "b", "c", "d"),
            "<b>user<say>a<e><b>assistant«<say>b»<e><b>user<say>c<e><b>assistant«<say>d<done>»",
            id="an earlier turn ends in a token that does not stop, as GPT-OSS",
        ),
        pytest.param(
            LAST_THINKS,
            turns("a", "b", "c", "d"),
            "<b>user\na<e>\n<b>assistant\n«b<e>»\n<b>user\nc<e>\n<b>assistant\n«<think></think>d<e>»\n",
            id="an empty thought in the last turn, as Qwen3",
        ),
        pytest.param(
            plain("{% for part in m.content %}{{ part.text }}{% endfor %}"),
            turns("a", "b"),
            "<b>user\na<e>\n<b>assistant\n«b<e>»\n",
            id="content in parts, as Idefics",
        ),
        pytest.param(
            PLAIN.replace("messages", "messages if m.role != 'developer'"),
            [say("developer", "s"), *turns("a", "b")],
            "<b>system\ns<e>\n<b>user\na<e>\n<b>assistant\n«b<e>»\n",
            id="no developer",
        ),
        pytest.param(
            PLAIN,
            turns("9081726354" + "0" * 8, "90817263549081726354"),
            "<b>user\n908172635400000000<e>\n<b>assistant\n«90817263549081726354<e>»\n",
            id="texts like anchors",
        ),
    ],
)
def test_the_answers_are_the_targets_with_their_end(template, messages, expected):
    assert shown(template, messages) == [expected]


def test_generation_marks_are_taken_if_they_are_right():
    messages = turns("a", "b", "c", "d")
    with_newline = PLAIN.replace(
        "{{ m.content }}<e>\n",
        "{% if m.role == 'user' %}{{ m.content }}<e>\n{% else %}\n  {% generation %}\n"
        "{{ m.content }}<e>\n  {% endgeneration %}\n{% endif %}",
    )
    assert targets(with_newline, messages) == ["«b<e>\n»«d<e>\n»"]
    messages[1]["train"] = False
    assert targets(with_newline, messages) == ["«d<e>\n»"]
    assert targets(with_newline, messages, is_verbatim=True) == ["«d<e>»"]
    without_end = MARKED.replace("<e>{% endgeneration %}", "{% endgeneration %}<e>")
    around_all = plain("{% generation %}{{ m.content }}{% endgeneration %}")
    assert targets(without_end, messages) == targets(around_all, messages) == ["«d<e>»"]
    assert targets(f"{{% generation %}}{PLAIN}{{% endgeneration %}}", messages) == ["«d<e>»"]


@pytest.mark.parametrize("mark", [{"train": False}, {"training": "False"}, {"weight": 0}])
def test_a_turn_can_be_left_out(mark):
    messages = turns("a", "b", "c", "d")
    messages[1] |= mark
    assert targets(PLAIN, messages) == ["«d<e>»"]


def test_a_records_variables_reach_the_template():
    record = {"messages": turns("a", "b"), "chat_template_kwargs": {"day": "Monday"}}
    assert shown("{{ day }}" + PLAIN, record)[0].startswith("Monday<b>user")


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        "{{ c.function.arguments|tojson }}",
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
        "{{ raise_exception('ids') if c.id|length != 9 }}{{ c.function.arguments|tojson }}",
    ],
    ids=["mapping", "text", "prints either", "needs ids"],
)
def test_arguments_are_written_once_as_json(arguments, as_text):
    given = {"port": 'Ö "1"'}
    function = {"name": "tide", "arguments": json.dumps(given) if as_text else given}
    messages = [USE[0], say("assistant", None, tool_calls=[{"function": function}])]
    assert targets(calling(arguments), messages) == ['«<call>tide{"port": "Ö \\"1\\""}<e>»']


@pytest.mark.parametrize(
    "content", ["{{ m.content }}", "{{ m.content|tojson if m.role == 'tool' else m.content }}"]
)
@pytest.mark.parametrize("value", [{"knots": "3"}, [{"text": "a"}], 7])
def test_a_result_that_is_no_text_is_written_as_json(content, value):
    (text,) = shown(calling(content=content), [*USE[:2], result(value), USE[3]])
    assert f"<b>tool\n{json.dumps(value)}<e>" in text.replace('"7"', "7")


def test_a_template_that_checks_the_order_of_roles():
    check = (
        "{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{{ m.content }}"
    )
    messages = [*USE[:3], call("Mull", 1), result("", 1), USE[3]]
    assert targets(calling("{{ c.function.arguments.port }}", check), messages) == [
        "«<call>tideOban<e>»«<call>tideMull<e>»«Low.<e>»"
    ]


@pytest.mark.parametrize(
    "thoughtful",
    [
        lambda thought, text: say("assistant", text, reasoning_content=thought),
        lambda thought, text: say("assistant", text, reasoning=thought),
        lambda thought, text: say("assistant", f"<think>{thought}</think>{text}"),
        lambda thought, text: say(
            "assistant", [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        ),
    ],
    ids=["reasoning_content", "reasoning", "tags", "parts"],
)
def test_reasoning_that_only_the_last_turn_keeps_gives_an_example_for_each(thoughtful):
    messages = [say("user", "a"), thoughtful("hm", "b"), say("user", "c"), thoughtful("oh", "d")]
    assert shown(CHANNELS, messages) == [
        "<b>user<say>a<e><b>assistant<say>b<e><b>user<say>c<e>"
        "<b>assistant«<why>oh<e><b>assistant<say>d<done>»",
        "<b>user<say>a<e><b>assistant«<why>hm<e><b>assistant<say>b<done>»",
    ]


def test_reasoning_that_no_turn_keeps_follows_the_prompt():
    assert shown(NEVER_THINKS, turns("a", "<think>\nhm</think>b", "c", "oh</think>d")) == [
        "<b>user\na<e>\n<b>assistant\nb<e>\n<b>user\nc<e>\n<b>assistant\n<think>\n«oh</think>d<e>»",
        "<b>user\na<e>\n<b>assistant\n<think>\n«hm</think>b<e>»",
    ]
    assert targets(NEVER_THINKS, THINKS) == ["«hm\n</think>\n\na<e>»"]


def test_thinking_is_switched_on_for_reasoning_unless_the_record_says_otherwise():
    template = NEVER_THINKS.replace("<think>\n", "{{ '<think>' if thinking else '</think>' }}")
    assert shown(template, THINKS)[0].endswith("assistant\n<think>«hm\n</think>\n\na<e>»")
    with pytest.raises(JobError, match="leaves out the reasoning of message 2"):
        shown(template, {"messages": THINKS, "chat_template_kwargs": {"thinking": False}})


def test_each_answer_follows_the_system_message_that_its_prompt_had():
    template = each(
        "{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}"
    )
    messages = [say("system", "S"), *turns("a", "b", "c", "d")]
    assert shown(template, messages) == ["[a]b</s>[Sc]«d</s>»", "[Sa]«b</s>»"]


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (PLAIN, USE, r"the tool call of message 2 \(assistant\). Remove such conversations"),
        (PLAIN, THINKS, r"the reasoning of message 2 \(assistant\). Move it into the content"),
        (
            calling().replace("messages", "messages if m.role != 'tool'"),
            USE,
            r"the text of message 3 \(tool\)",
        ),
        (
            calling(content="{{ m.content if not m.tool_calls }}"),
            [USE[0], call("Oban", content="Let me see.")],
            r"the text of message 2 \(assistant\)",
        ),
    ],
    ids=["call", "reasoning", "result", "text beside a call"],
)
def test_what_a_template_drops_stops_the_job(template, messages, lost):
    with pytest.raises(JobError, match=f"a.jsonl: the chat template leaves out {lost}"):
        shown(template, {"messages": messages, "tools": TOOLS})


@pytest.mark.parametrize("value", [{"knots": 3}, [{"knots": 3}], [3], 3, {}])
def test_a_result_without_text_is_followed_too(value):
    with pytest.raises(JobError, match=r"the text of message 3 \(tool\)"):
        shown(
            calling().replace("messages", "messages if m.role != 'tool'"),
            [*USE[:2], result(value), USE[3]],
        )


@pytest.mark.parametrize("template", [calling(), RESULTS_INSIDE, LAST_THINKS])
def test_a_run_of_an_earlier_release_has_the_same_targets_where_they_were_right(template):
    messages = USE if "<call>" in template else [*turns("a", "b"), say("assistant", "c")]
    assert shown(template, messages, is_verbatim=True) == shown(template, messages)


def test_spaces_are_targets_although_a_tokenizer_trims_their_offsets():
    tokenizer = tokenizer_for(PLAIN)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert made(tokenizer, turns("a b", "if a:\n   b"))[0].targets == "«if a:\n   b<e>»"


@pytest.mark.parametrize("template", [PLAIN, MARKED])
def test_a_template_may_need_a_system_message_a_variable_or_the_first_question(template):
    needs = "{{ raise_exception('no') if messages[0].role != 'system' }}{{ name + ':' }}"
    needs += "{{ raise_exception('no') if 'later' in messages[1].content }}"
    messages = [say("system", "s"), *turns("a", "b", "later", "d")]
    record = {"messages": messages, "chat_template_kwargs": {"name": "x"}}
    assert targets(needs + template, record) == ["«b<e>»«d<e>»"]


def test_named_templates_need_a_default():
    tokenizer = tokenizer_for(PLAIN)
    tokenizer.chat_template = {"rag": PLAIN}
    with pytest.raises(JobError, match="has the chat templates rag, and no default"):
        made(tokenizer, turns("a", "b"))


def test_a_conversation_that_cannot_be_followed_is_skipped():
    assert shown(plain("{{ m.content[:40] }}"), turns("a", "long " * 9)) == []


@pytest.mark.parametrize("template", [PLAIN, MARKED, LAST_THINKS, CHANNELS, calling()])
def test_the_work_is_linear_in_the_turns(template):
    def rendered(count):
        tokenizer = tokenizer_for(template)
        messages = [USE[0], *USE[1:3] * count] if "call" in template else turns(*"ab" * count)
        render = mock.Mock(wraps=tokenizer.apply_chat_template)
        with mock.patch.object(tokenizer, "apply_chat_template", render):
            (example,) = made(tokenizer, messages)
        assert example.targets.count("«") == count
        return sum(len(one.args[0]) for one in render.call_args_list)

    assert rendered(100) < 10 * rendered(10)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, ["<e>"]),
        (PLAIN.replace("<e>", "<stop><e>"), ["<e>"]),
        (CHANNELS, ["<done>"]),
        (RESULTS_INSIDE, ["<e>", "<result>"]),
        (each("<b>{{ m.content }}") + PROMPT, ["</s>", "<b>"]),
        (each("{{ m.content }}\nEND\n"), ["</s>"]),
    ],
)
def test_the_tokens_at_which_a_model_must_stop(template, expected):
    assert stop_tokens(tokenizer_for(template)) == expected
