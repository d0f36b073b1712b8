"""Has PEFT make adapters, and prints what it answers with them. Usage: peft-adapters.py JOBS_FILE

- {"checkpoint", "folder", "tokens", "isGguf"} saves a random adapter on every projection in FOLDER/peft, and gives
  {"logprobs"} of each token after the first. With "isGguf", it also writes base.gguf and adapter.gguf there.
- {"checkpoint", "folder", "question", "answer", "others"} trains an adapter to give that answer, saves it with its
  tokenizer, and gives {"answers"} to all the questions, each for as long as the best token clearly leads.
"""

import json
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import peft
import torch
import transformers

sys.path.append(str(Path(__file__).parent / "llama-cpp"))
from converter import converter_for

torch.set_num_threads(1)

MIN_LEAD = 0.01
RANK = 4


def adapted(checkpoint, **settings):
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
    names = [name for name, module in model.float().named_modules() if isinstance(module, torch.nn.Linear)]
    own = [name for name in names if not re.search("lm_head|vision|audio|router", name)]
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="|".join(map(re.escape, own)), **settings)
    return peft.get_peft_model(model, config).eval()


def write_gguf(model, checkpoint, folder):
    """Each update is converted whole, as the base's matrix is, and then factored again."""
    converter = converter_for(checkpoint)
    converter.write(folder / "base.gguf", "gpt-2")
    writer = gguf.GGUFWriter(folder / "adapter.gguf", gguf.MODEL_ARCH_NAMES[converter.arch])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 2 * RANK)
    names = gguf.get_tensor_name_map(converter.arch, converter.layers)
    for name, module in model.base_model.model.named_modules():
        if not isinstance(module, peft.tuners.lora.Linear):
            continue
        update = module.get_delta_weight("default").detach().numpy() / 2
        for own, values in converter.convert(f"{name.replace('language_model.', '')}.weight", update):
            left, sizes, right = np.linalg.svd(np.atleast_2d(values), full_matrices=False)
            missing = max(RANK - len(sizes), 0)
            stored = names.get_name(own, try_suffixes=[".weight"]) or own
            writer.add_tensor(f"{stored}.lora_a", np.pad(right[:RANK], [(0, missing), (0, 0)]))
            writer.add_tensor(f"{stored}.lora_b", np.ascontiguousarray(np.pad((left * sizes)[:, :RANK], [(0, 0), (0, missing)])))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def draw(checkpoint, folder, tokens, isGguf):
    model = adapted(checkpoint, r=RANK, lora_alpha=2 * RANK, init_lora_weights=False)
    model.save_pretrained(Path(folder, "peft"))
    if isGguf:
        write_gguf(model, Path(checkpoint), Path(folder))
    rows = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    return {"logprobs": [float(row[token]) for row, token in zip(rows, tokens[1:])]}


def train(checkpoint, folder, question, answer, others):
    model = adapted(checkpoint, r=16, lora_alpha=32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    ids_of = lambda text: tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]
    prompt, wanted = ids_of(question), tokenizer(answer + tokenizer.eos_token)["input_ids"]
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], lr=1e-3)
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.tensor([prompt + wanted]), labels=torch.tensor([[-100] * len(prompt) + wanted])).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def clear_answer(ids):
        found = model.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False, output_logits=True, return_dict_in_generate=True)
        is_clear = [float(-row[0].topk(2).values.diff()) > MIN_LEAD for row in found.logits] + [False]
        return {"prompt_ids": ids, "output_ids": found.sequences[0, len(ids) :][: is_clear.index(False)].tolist()}

    return {"answers": [clear_answer(ids_of(text)) for text in [question, *others]]}


jobs = json.loads(Path(sys.argv[1]).read_text())
print(json.dumps([(draw if "tokens" in job else train)(**job) for job in jobs]))
