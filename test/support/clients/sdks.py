"""The official clients for Python, as sdks.mjs uses those for JavaScript: sdks.py URL MODEL ENCODER"""

import json
import os
import sys

import anthropic
import ollama
import openai

url, model, encoder = sys.argv[1:]
KEY = "secret"
NAME = "Capital"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
QUESTION = {"role": "user", "content": "What is the capital of France?"}
RESULT = "The capital of France is Paris."


def status_of(kind, act):
    try:
        act()
    except kind as error:
        return error.status_code


def with_openai():
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0).responses
    tools = [{"type": "function", "name": NAME, "parameters": PARAMETERS, "strict": True}]
    common = {"model": model, "temperature": 0, "tools": tools}
    with responses.stream(**common, input=[QUESTION], tool_choice={"type": "function", "name": NAME}) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    with responses.stream(**common, input=[result], previous_response_id=first.id, max_output_tokens=40) as stream:
        events = list(stream)
    return {
        "call": [call.name, call.parsed_arguments],
        "text": "".join(event.delta for event in events if event.type == "response.output_text.delta"),
        "cached": events[-1].response.usage.input_tokens_details.cached_tokens,
        "missing": status_of(openai.NotFoundError, lambda: responses.create(model="other", input="Hi")),
    }


def with_anthropic():
    messages = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0).messages
    common = {"model": model, "max_tokens": 40, "tools": [{"name": NAME, "input_schema": PARAMETERS}]}
    with messages.stream(**common, messages=[QUESTION], tool_choice={"type": "tool", "name": NAME}) as stream:
        content = stream.get_final_message().content
    (call,) = content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    with messages.stream(**common, messages=history) as stream:
        text = "".join(stream.text_stream)
        usage = stream.get_final_message().usage
    return {
        "call": [call.name, call.input],
        "text": text,
        "cached": usage.cache_read_input_tokens,
        "missing": status_of(anthropic.NotFoundError, lambda: messages.count_tokens(model="other", messages=history)),
    }


def with_ollama():
    client = ollama.Client(url, headers={"authorization": f"Bearer {KEY}"})
    tools = [{"type": "function", "function": {"name": NAME, "parameters": PARAMETERS}}]

    def turn(messages):
        options = {"temperature": 0, "num_predict": 40}
        parts = [part.message for part in client.chat(f"{model}:latest", messages, tools=tools, options=options, stream=True)]
        calls = [call for part in parts for call in part.tool_calls or []]
        return ollama.Message(role="assistant", content="".join(part.content for part in parts), tool_calls=calls)

    history = [*json.loads(os.environ["EXAMPLES"]), QUESTION]
    message = turn(history)
    called = message.tool_calls[0].function
    assert f"{model}:latest" in [one.model for one in client.list().models]
    assert "tools" in client.show(model).capabilities
    return {
        "call": [called.name, called.arguments],
        "text": turn([*history, message, {"role": "tool", "tool_name": NAME, "content": RESULT}]).content,
        "missing": status_of(ollama.ResponseError, lambda: client.show("other")),
        "vector": client.embed(encoder, os.environ["SENTENCE"]).embeddings[0],
        "loaded": [one.name for one in client.ps().models],
    }


print(json.dumps({"openai": with_openai(), "anthropic": with_anthropic(), "ollama": with_ollama()}))
