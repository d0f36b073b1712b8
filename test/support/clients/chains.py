"""LangChain's chat, tools, structured output and embeddings in each dialect: chains.py URL MODEL ENCODER"""

import json
import os
import sys
from typing import Literal

from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

url, model, encoder = sys.argv[1:]
KEY = "secret"
QUESTION = HumanMessage("What is the capital of France?")


class Capital(BaseModel):
    """Notes a capital."""

    city: Literal["Paris", "Rome"]


def examples():
    """Ollama's API can't force a call, so the model is shown some."""
    for index, message in enumerate(json.loads(os.environ["EXAMPLES"])):
        if message["role"] == "user":
            yield HumanMessage(message["content"])
        elif message["role"] == "tool":
            yield ToolMessage(message["content"], tool_call_id=str(index - 1))
        else:
            calls = [call["function"] for call in message.get("tool_calls", [])]
            calls = [{"name": call["name"], "args": call["arguments"], "id": str(index)} for call in calls]
            yield AIMessage(message.get("content", ""), tool_calls=calls)


def use(chat, before=()):
    answer, *rest = chat.stream([QUESTION])
    for chunk in rest:
        answer += chunk
    asked = chat.bind_tools([Capital], tool_choice="Capital").invoke([*before, QUESTION])
    call = asked.tool_calls[0]
    result = ToolMessage("The capital of France is Paris.", tool_call_id=call["id"])
    return {
        "chat": answer.text,
        "call": [call["name"], call["args"]],
        "text": chat.bind_tools([Capital]).invoke([*before, QUESTION, asked, result]).text,
        "parsed": chat.with_structured_output(Capital, method="json_schema").invoke([QUESTION]).model_dump(),
    }


openai = {"base_url": f"{url}/v1", "api_key": KEY, "max_retries": 0}
ollama = {"base_url": url, "client_kwargs": {"headers": {"authorization": f"Bearer {KEY}"}}, "validate_model_on_init": True}
chats = {
    "completions": use(ChatOpenAI(model=model, max_tokens=32, **openai)),
    "responses": use(ChatOpenAI(model=model, max_tokens=32, use_responses_api=True, **openai)),
    "anthropic": use(ChatAnthropic(model=model, max_tokens=32, base_url=url, api_key=KEY, max_retries=0)),
    "ollama": use(ChatOllama(model=model, num_predict=32, **ollama), list(examples())),
}
embedders = [OpenAIEmbeddings(model=encoder, check_embedding_ctx_length=False, **openai), OllamaEmbeddings(model=encoder, **ollama)]
print(json.dumps({"chats": chats, "vectors": [one.embed_query(os.environ["SENTENCE"]) for one in embedders]}))
