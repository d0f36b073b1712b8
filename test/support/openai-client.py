"""Uses a host through OpenAI's own client, and prints what came back as JSON: openai-client.py URL MODEL"""

import json
import sys
from typing import Literal

import openai
import pydantic

url, model = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
question = {"role": "user", "content": "What is the capital of France?"}
chat = {"model": model, "messages": [question], "temperature": 0, "max_tokens": 60}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


def refusal(**changes) -> list:
    try:
        client.chat.completions.create(**{**chat, **changes})
    except openai.APIStatusError as error:
        return [type(error).__name__, error.param]
    return []


short = {**chat, "max_tokens": 7}
chunks = list(client.chat.completions.create(**short, stream=True, stream_options={"include_usage": True}))
tools = [openai.pydantic_function_tool(Capital)]
with client.chat.completions.stream(**chat, tools=tools, tool_choice="required", parallel_tool_calls=False) as stream:
    [call] = stream.get_final_completion().choices[0].message.tool_calls
completion = client.completions.create(model=model, prompt="One, two, three,", max_tokens=1, temperature=0)
embeddings = client.embeddings.create(model="all-MiniLM-L6-v2", input="The coach leaves at dawn.")
results = {
    "chat": client.chat.completions.create(**short).choices[0].message.content,
    "streamed": "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]),
    "streamed_tokens": chunks[-1].usage.completion_tokens,
    "completion": completion.choices[0].text,
    "call": [call.function.name, call.function.parsed_arguments.model_dump()],
    "parsed": client.chat.completions.parse(**chat, response_format=Capital).choices[0].message.parsed.model_dump(),
    "embedding": embeddings.data[0].embedding,
    "refusals": [refusal(model="other"), refusal(temperature=-1)],
}
print(json.dumps(results))
