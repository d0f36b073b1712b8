"""What transformers makes of seeded conversations. Usage: template-reference.py COUNT TEMPLATE_FILE...

Prints {"bodies": [REQUEST], "prompts": {FILE: [PROMPT]}}. A request is JSON in a string, so that its
numbers and the order of its keys arrive as they are. A prompt is null where the template fails.
"""
import json
import random
import sys
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

draw = random.Random(12)
WORDS = ["tide", "Straße", "ΟΔΟΣ", "İzmir", "潮汐", "🌊", "it's", '"so"', "a\\b", "<b>&", "\n", "\n\n", "\t", " ",
         "\u00a0", "\u0085", "\ufeff", "\u2028", "\x1f", "\x7f", "{{ x }}", "%s", "12.0", "</think>", "<think>"]
NUMBERS = [0, -3, 12, 12.0, -0.0, 0.25, 1e-7, 1e-4, 1e16, 1.5e300, 123456789012345.6, 7203948576102938475, -(10**30)]
THOUGHTS = ["reasoning_content", "reasoning", "thinking"]
KEYS = ["city", "b", "a", "10", "2", "items", "type", "constructor", "größe"]


def text():
    return "".join(draw.choice(WORDS) + draw.choice(["", " "]) for _ in range(draw.randint(1, 5)))


def keys(least=0):
    return draw.sample(KEYS, draw.randint(least, 3))


def value(depth=2):
    kinds = [text, lambda: draw.choice(NUMBERS), lambda: draw.choice(NUMBERS), lambda: draw.choice([True, False, None])]
    if depth:
        kinds += [lambda: [value(depth - 1) for _ in range(draw.randint(0, 3))], lambda: {key: value(depth - 1) for key in keys()}]
    return draw.choice(kinds)()


def shuffled(fields):
    return dict(draw.sample(list(fields.items()), len(fields)))


def schema(depth=2):
    kinds = [
        lambda: {"type": "string", "enum": [text(), text()]},
        lambda: {"type": "number", "minimum": draw.choice(NUMBERS)},
        lambda: {"type": ["integer", "null"], "default": None},
        lambda: {"type": "boolean", "default": False},
        lambda: {"anyOf": [{"type": "string"}, {"type": "null"}]},
        dict,
    ]
    if depth:
        kinds += [lambda: {"type": "array", "items": schema(depth - 1)}, lambda: parameters(depth - 1)]
    return shuffled(draw.choice(kinds)() | ({"description": text()} if draw.random() < 0.8 else {}))


def parameters(depth=2):
    names = keys(1)
    return shuffled({"type": "object", "properties": {name: schema(depth) for name in names}, "required": names[:1]})


def request():
    tools = [
        shuffled({"type": "function", "function": shuffled({"name": name, "description": text(), "parameters": parameters()})})
        for name in draw.sample(["refund", "look_up"], draw.randint(0, 2))
    ]
    messages = [{"role": "system", "content": text()}] if draw.random() < 0.4 else []
    for _ in range(draw.randint(0, 2)):
        messages.append({"role": "user", "content": text()})
        if tools and draw.random() < 0.8:
            calls = [
                {"id": f"call{draw.randrange(10**5):05}", "type": "function",
                 "function": {"name": draw.choice(tools)["function"]["name"], "arguments": {key: value() for key in keys()}}}
                for _ in range(draw.choice([1, 1, 2]))
            ]
            messages.append({"role": "assistant", "content": draw.choice(["", text()]), "tool_calls": calls})
            messages += [{"role": "tool", "content": text(), "tool_call_id": call["id"]} for call in calls]
        thoughts = {draw.choice(THOUGHTS): text()} if draw.random() < 0.3 else {}
        messages.append({"role": "assistant", "content": text(), **thoughts})
    messages.append({"role": "user", "content": text()})
    if continues := draw.random() < 0.2:
        messages.append({"role": "assistant", "content": text()})
    variables = draw.choice([{}, {"enable_thinking": False}, {"enable_thinking": True, "note": value()}])
    return {"messages": messages, "tools": tools, "continue_final_message": continues, "chat_template_kwargs": variables}


def as_sent(body):
    """A client sends a call's arguments as JSON in a string."""
    sent = json.loads(json.dumps(body))
    for call in (call for message in sent["messages"] for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=draw.random() < 0.5)
    return json.dumps(sent)


def prompt(template, body):
    continues = body["continue_final_message"]
    # Stagecoach gives a message's thoughts every name that templates read.
    messages = [message | {name: message[given] for given in THOUGHTS if given in message for name in THOUGHTS}
                for message in body["messages"]]
    try:
        return tokenizer.apply_chat_template(
            messages, tools=body["tools"] or None, chat_template=template, tokenize=False,
            add_generation_prompt=not continues, continue_final_message=continues, **body["chat_template_kwargs"])
    except Exception:
        return None


tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>")
bodies = [request() for _ in range(int(sys.argv[1]))]
templates = {file: Path(file).read_text(encoding="utf-8") for file in sys.argv[2:]}
prompts = {file: [prompt(template, body) for body in bodies] for file, template in templates.items()}
print(json.dumps({"bodies": [as_sent(body) for body in bodies], "prompts": prompts}))
