"""Ollama's official client against the router at SEGNO_URL. tests/it/python.rs starts it.

The models' weights are random, so the grammars of its presets decide what they say.
"""

import json
import math
import os
import time
import urllib.request
from typing import Literal

import ollama
import pydantic
import pytest

URL = os.environ["SEGNO_URL"]
ASK = [{"role": "user", "content": "Weather?"}]
FEW = {"num_predict": 6, "temperature": 0}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Łódź"]


def weather(city: str) -> str:
    """Tells the weather.

    Args:
        city: Where
    """
    return city


@pytest.fixture
def client():
    return ollama.Client(host=URL)


def post(path, body):
    with urllib.request.urlopen(f"{URL}{path}", json.dumps(body).encode()) as reply:
        return json.load(reply)


def running(client):
    return {model.model: model for model in client.ps().models}


def wait_until(holds):
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_models_are_listed_and_shown_without_being_loaded(client):
    models = {model.model: model for model in client.list().models}
    assert set(models) == {"bert", "caller", "gemma3", "llama"}
    assert models["llama"].details.family == "llama"
    assert models["llama"].size == os.path.getsize("tests/models/llama.gguf")
    assert client.show("bert").capabilities == ["embedding"]
    shown = client.show("gemma3:latest")
    assert {"completion", "tools", "vision"} <= set(shown.capabilities)
    assert shown.modelinfo["gemma3.context_length"] > 0
    assert not running(client)
    with pytest.raises(ollama.ResponseError, match="not found.*bert, caller") as refusal:
        client.chat("absent", ASK)
    assert refusal.value.status_code == 404


def test_chat_says_what_the_openai_route_says_plain_and_streamed(client):
    expected = post("/v1/chat/completions", {"model": "llama", "messages": ASK, "max_tokens": 6, "temperature": 0})
    reply = client.chat("llama", ASK, options=FEW, logprobs=True, top_logprobs=2)
    assert reply.message.content == expected["choices"][0]["message"]["content"]
    assert (reply.done_reason, reply.eval_count) == ("length", 6)
    assert reply.prompt_eval_count == expected["usage"]["prompt_tokens"]
    assert [len(token.top_logprobs) for token in reply.logprobs] == [2] * 6
    pieces = list(client.chat("llama", ASK, options=FEW, stream=True))
    assert "".join(piece.message.content for piece in pieces) == reply.message.content
    assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_calls_come_apart_and_go_back_in(client, stream):
    reply = client.chat("caller", ASK, tools=[weather], think=True, stream=stream)
    messages = [piece.message for piece in (reply if stream else [reply])]
    assert "".join(message.thinking or "" for message in messages) == "Hm"
    calls = [call for message in messages for call in message.tool_calls or []]
    assert [(call.function.name, call.function.arguments) for call in calls] == [("weather", {"city": "Łódź"})]
    result = {"role": "tool", "tool_name": "weather", "content": "Rain"}
    history = [*ASK, ollama.Message(role="assistant", tool_calls=calls), result]
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Łódź"}'}}
    same = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Rain"}]
    expected = post("/v1/chat/completions/input_tokens", {"model": "caller", "messages": same})["input_tokens"]
    assert client.chat("caller", history, options=FEW).prompt_eval_count == expected


def test_format_binds_the_answer(client):
    reply = client.chat("llama", ASK, format=Place.model_json_schema(), think=False, options={"seed": 1})
    Place.model_validate_json(reply.message.content)
    reply = client.generate("llama", "Where?", format="json", think=False, options={**FEW, "num_predict": 32})
    assert reply.response.lstrip().startswith("{")


def test_generate_takes_a_raw_prompt_and_a_context(client):
    expected = post("/completion", {"model": "llama", "prompt": "Price:", "n_predict": 6, "temperature": 0})
    assert client.generate("llama", "Price:", raw=True, options=FEW).response == expected["content"]
    first = client.generate("llama", "One", system="Be brief.", options=FEW)
    second = client.generate("llama", "Two", context=first.context, options=FEW)
    assert second.context[: len(first.context)] == first.context


def test_an_image_is_seen(client):
    def first_token(image):
        reply = client.generate("gemma3", "What?", images=[f"tests/models/{image}"], options=FEW, logprobs=True)
        return reply.logprobs[0].logprob

    assert first_token("image-a.png") != first_token("image-b.png")
    message = {**ASK[0], "images": ["tests/models/image-a.png"]}
    counts = [client.chat("gemma3", messages, options=FEW).prompt_eval_count for messages in (ASK, [message])]
    assert counts[0] < counts[1]
    with pytest.raises(ollama.ResponseError, match="image input is not supported"):
        client.chat("llama", [message])


def test_embeddings_are_those_of_the_openai_route_and_long_texts_are_cut(client):
    expected = [one["embedding"] for one in post("/v1/embeddings", {"model": "bert", "input": ["a", "b c"]})["data"]]
    assert client.embed("bert", ["a", "b c"]).embeddings == expected
    unscaled = client.embeddings("bert", "a").embedding
    assert [value / math.hypot(*unscaled) for value in unscaled] == pytest.approx(expected[0], abs=1e-4)
    assert len(client.embed("bert", "a", dimensions=4).embeddings[0]) == 4
    assert client.embed("bert", "a " * 9000).prompt_eval_count == running(client)["bert"].context_length
    with pytest.raises(ollama.ResponseError, match="tokens"):
        client.embed("bert", "a " * 9000, truncate=False)


def test_keep_alive_loads_and_unloads_and_the_conversation_stays(client):
    assert client.generate("llama", keep_alive="1h").done_reason == "load"
    assert running(client)["llama"].expires_at.timestamp() == pytest.approx(time.time() + 3600, abs=300)
    request = {"model": "llama", "messages": [{"role": "user", "content": "Stay"}], "options": FEW, "stream": False}
    client.chat(**request, keep_alive=0)
    wait_until(lambda: "llama" not in running(client))
    reply = post("/api/chat", request)
    assert reply["prompt_eval_cached_count"] == reply["prompt_eval_count"] - 1
    assert client.chat("llama", keep_alive=0).done_reason == "unload"
    wait_until(lambda: "llama" not in running(client))
