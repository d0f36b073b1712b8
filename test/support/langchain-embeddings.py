"""Embeds a text with LangChain as it comes, and with the setting that sends text. Usage: URL MODEL TEXT"""
import json
import sys

import openai
import tiktoken
from langchain_openai import OpenAIEmbeddings

url, model, text = sys.argv[1:]
# tiktoken would download its table. With one token a byte, its ids are as small and as foreign.
ranks = {bytes([byte]): byte for byte in range(256)}
tiktoken.registry.ENCODINGS["cl100k_base"] = tiktoken.Encoding("bytes", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={})

settings = {"model": model, "base_url": f"{url}/v1", "api_key": "unused"}
refusal = None
try:
    OpenAIEmbeddings(**settings).embed_query(text)
except openai.BadRequestError as error:
    refusal = str(error)
vector = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_query(text)
print(json.dumps({"refusal": refusal, "vector": vector}))
