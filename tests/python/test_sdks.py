"""The official SDKs against the server at SEGNO_URL, whose key is SEGNO_KEY. tests/it/python.rs starts it.

The model's weights are random, so grammars decide what it says. The SDKs check every reply against their own types.
"""

import json
import os
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

URL, KEY = os.environ["SEGNO_URL"], os.environ["SEGNO_KEY"]
ASK = [{"role": "user", "content": "Weather?"}]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Łódź"]


SCHEMA = Place.model_json_schema()


def saying(text):
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}


@pytest.fixture
def gpt():
    return openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude():
    return anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0, _strict_response_validation=True)


def test_models_are_listed(gpt):
    assert [model.id for model in gpt.models.list()] == ["tiny"]
    assert gpt.models.retrieve("tiny").id == "tiny"


def test_completion_plain_and_streamed(gpt):
    request = {"model": "tiny", "prompt": "Price:", "extra_body": saying("5 €")}
    assert gpt.completions.create(**request).choices[0].text == "5 €"
    # The SDK's type wants a finish_reason in every chunk, which OpenAI's own server leaves null too.
    chunks = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "5 €"


def test_chat_plain_and_streamed(gpt):
    request = {"model": "tiny", "messages": ASK, "logprobs": True, "top_logprobs": 2, "extra_body": saying("5 °C")}
    plain = gpt.chat.completions.create(**request)
    with gpt.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (plain, streamed):
        choice = reply.choices[0]
        assert (choice.message.content, choice.finish_reason) == ("5 °C", "stop")
        assert [len(token.top_logprobs) for token in choice.logprobs.content] == [2] * reply.usage.completion_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == plain.usage.prompt_tokens - 1


def test_chat_tool_round_trip(gpt):
    request = {"model": "tiny", "tools": [openai.pydantic_function_tool(Place)], "parallel_tool_calls": False}
    with gpt.chat.completions.stream(**request, messages=ASK, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Place)
    history = [*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    reply = gpt.chat.completions.create(**request, messages=history, tool_choice="none", extra_body=saying("Wet"))
    assert reply.choices[0].message.content == "Wet"


def test_chat_schema(gpt):
    reply = gpt.chat.completions.parse(model="tiny", messages=ASK, response_format=Place, n=2)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Place, Place]


def test_responses_plain_and_streamed(gpt):
    request = {"model": "tiny", "input": "Weather?", "extra_body": saying("<think>Hm</think>5 °C")}
    with gpt.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for reply in (gpt.responses.create(**request), streamed):
        assert (reply.output[0].content[0].text, reply.output_text, reply.status) == ("Hm", "5 °C", "completed")
    assert gpt.responses.input_tokens.count(input="Weather?").input_tokens == streamed.usage.input_tokens


def test_responses_tool_round_trip(gpt):
    request = {"model": "tiny", "tools": [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": False}]}
    with gpt.responses.stream(**request, input=ASK, tool_choice={"type": "function", "name": "look"}) as stream:
        (call,) = stream.get_final_response().output
    assert Place.model_validate_json(call.arguments) and call.name == "look"
    history = [*ASK, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}]
    assert (
        gpt.responses.create(**request, input=history, tool_choice="none", extra_body=saying("Wet")).output_text
        == "Wet"
    )


def test_responses_schema(gpt):
    assert isinstance(gpt.responses.parse(model="tiny", input=ASK, text_format=Place).output_parsed, Place)


def test_messages_plain_and_streamed(claude):
    request = {"model": "tiny", "max_tokens": 99, "messages": ASK, "extra_body": saying("<think>Hm</think>5 °C")}
    with claude.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    total = claude.messages.count_tokens(model="tiny", messages=ASK).input_tokens
    for reply in (claude.messages.create(**request), streamed):
        thought, text = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("Hm", "5 °C", "end_turn")
        assert thought.signature and reply.usage.input_tokens + reply.usage.cache_read_input_tokens == total


def test_messages_tool_round_trip(claude):
    request = {"model": "tiny", "max_tokens": 400, "tools": [{"name": "look", "input_schema": SCHEMA}]}
    with claude.messages.stream(**request, messages=ASK, tool_choice={"type": "tool", "name": "look"}) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert Place.model_validate(call.input) and reply.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    history = [*ASK, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    last = claude.messages.create(**request, messages=history, tool_choice={"type": "none"}, extra_body=saying("Wet"))
    assert last.content[0].text == "Wet" and last.usage.cache_read_input_tokens >= reply.usage.input_tokens


def test_messages_schema(claude):
    reply = claude.messages.parse(model="tiny", max_tokens=400, messages=ASK, output_format=Place)
    assert isinstance(reply.parsed_output, Place)


FILES = [{"path": "a.py", "text": 'print("é")\n' * 9}, {"text": "", "path": "b.py"}]
WRITE = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
CALLS = [f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': file})}\n</tool_call>" for file in FILES]
WRITING = {"model": "tiny", "extra_body": saying("<think>Hm</think>Now.\n" + "\n".join(CALLS))}


def test_chat_rebuilds_streamed_calls(gpt):
    tools = [{"type": "function", "function": {"name": "write", "parameters": WRITE}}]
    with gpt.chat.completions.stream(**WRITING, messages=ASK, tools=tools) as stream:
        pieces = sum(event.type == "tool_calls.function.arguments.delta" for event in stream)
        message = stream.get_final_completion().choices[0].message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == FILES
    assert [call.function.name for call in message.tool_calls] == ["write", "write"]
    assert pieces > 20 and message.content == "Now."


def test_responses_rebuild_streamed_calls(gpt):
    tools = [{"type": "function", "name": "write", "parameters": WRITE, "strict": False}]
    with gpt.responses.stream(**WRITING, input=ASK, tools=tools) as stream:
        deltas = [event for event in stream if event.type == "response.function_call_arguments.delta"]
        reply = stream.get_final_response()
    rebuilt = {event.item_id: event.snapshot for event in deltas}
    assert [json.loads(arguments) for arguments in rebuilt.values()] == FILES and len(deltas) > 20
    assert {call.id: call.arguments for call in reply.output[2:]} == rebuilt
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in reply.output[2:]]
    last = gpt.responses.create(model="tiny", input=results, previous_response_id=reply.id, extra_body=saying("Saved"))
    assert last.output_text == "Saved"


def test_messages_rebuild_streamed_calls(claude):
    tools = [{"name": "write", "input_schema": WRITE}]
    with claude.messages.stream(**WRITING, max_tokens=999, messages=ASK, tools=tools) as stream:
        pieces = sum(event.type == "input_json" for event in stream)
        reply = stream.get_final_message()
    assert [call.input for call in reply.content[2:]] == FILES and pieces > 20


def test_errors_become_the_sdks_exceptions(gpt, claude):
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model="tiny", max_tokens=1, messages=[{"role": "user", "content": "a " * 9000}])
