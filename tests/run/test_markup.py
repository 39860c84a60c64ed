"""Reasoning and calls that a server left in the text are no answer."""

import pytest
from pydantic import BaseModel

from tests.support.shop import play, quick
from turnstate.testing import say

BAR = "\uff5c"
THINKING = [
    "<think>I should pay.</think>\n",
    "  <think>I should",
    "I should pay.\n</think>\n\n",
    "<THINKING>One.</THINKING>\n<think>Two.</think>",
    "[THINK]I should pay.[/THINK]",
    "◁think▷I should pay.◁/think▷",
    "<seed:think>I should pay.</seed:think>",
    "<|channel|>analysis<|message|>I should pay.<|end|>",
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
]
CALLS = [
    f'<{BAR}DSML{BAR}tool_calls>\n<{BAR}DSML{BAR}invoke name="NAME">\n</{BAR}DSML{BAR}invoke>',
    f'<{BAR}DSML{BAR}invoke name="NAME">',
    f"<{BAR}tool▁calls▁begin{BAR}><{BAR}tool▁call▁begin{BAR}>NAME<{BAR}tool▁sep{BAR}>{{}}",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{}",
    "One moment.\n<tool_call>NAME\n<arg_key>cents</arg_key><arg_value>5</arg_value></tool_call>",
    "<think>Pay.</think><tool_call>\n<function=NAME>\n</function>\n</tool_call>",
    '<minimax:tool_call>\n<invoke name="NAME">',
    "<seed:tool_call><function=NAME>",
    "<longcat_tool_call>NAME</longcat_tool_call>",
    "<start_function_call>call:NAME{cents:5}<end_function_call>",
    "<|tool_call>call:NAME{cents:5}<tool_call|>",
    "<|tool_call_start|>[NAME(cents=5)]<|tool_call_end|>",
    '<TOOLCALL>[{"name": "NAME"}]</TOOLCALL>',
    '<|START_ACTION|>[{"tool_name": "NAME"}]<|END_ACTION|>',
    '<|action_start|><|plugin|>{"name": "NAME"}<|action_end|>',
    "<|python_tag|>NAME.call(cents=5)",
    "[TOOL_CALLS]NAME[ARGS]{}",
    '[TOOL_REQUEST]{"name": "NAME"}[END_TOOL_REQUEST]',
    'functools[{"name": "NAME"}]',
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{}",
    "```tool_code\nNAME(cents=5)\n```",
]
ANSWERS = [
    "<think>Easy.</think>\nIt is 4.",
    "Easy.</think>It is 4.",
    "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>4",
    "Some models close their reasoning with `</think>`",
    "Such models write <think> and later </think>",
    "Qwen wraps calls in `<tool_call>` tags.",
    'It looks like this:\n```\n<tool_call>{"name": "weather"}</tool_call>\n```',
    "I can pay you, or look up a balance.",
]


async def state_after(chat, text, shop):
    return (await play(chat, [say(text)], tools=shop.tools, limits=quick(repairs=0))).state


@pytest.mark.parametrize(
    "text",
    [
        *THINKING,
        *(text.replace("NAME", name) for text in CALLS for name in ("pay", "invented")),
        'Thought: pay.\nAction: pay\nAction Input: {"cents": 5}',
        '>>>pay\n{"cents": 5}',
        "<pay>\n<cents>5</cents>\n</pay>",
    ],
)
async def test_no_answer(chat, shop, text):
    assert await state_after(chat, text, shop) == "rejected"


@pytest.mark.parametrize("text", ANSWERS)
async def test_an_answer(chat, shop, text):
    assert await state_after(chat, text, shop) == "completed"


class Customer(BaseModel):
    name: str


@pytest.mark.parametrize("output", [None, Customer])
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "pay", "arguments": {"cents": 5}}',
        '{"name": "pay", "id": "c1", "arguments": {"cents": 5}}',
        '{"arguments": {\n"cents": 5}, "name": "pay"}',
        "<think>Pay.</think>\npay(cents=5)",
    ],
)
async def test_a_written_call_is_no_output_either(chat, shop, text, output):
    settings = {"tools": shop.tools, "output": output, "limits": quick(repairs=0)}
    outcome = await play(chat, [say(text)], **settings)
    assert outcome.state == "rejected"
    assert "spells out a call to pay" in outcome.explanation
