"""Saves tiny random models that see, and records what transformers answers about real photos.

Usage: vision-models.py FOLDER. Each model gets a folder with its checkpoint and chats.json, and one
more that ends in -gguf, with the text model and its mmproj in the layout of llama.cpp's converter.
"""
import json
import re
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import skimage
import torch
import torchvision.transforms.v2
import transformers as hf
from PIL import Image, ImageOps
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

sys.path.insert(0, str(Path(__file__).parent / "llama-cpp"))
from converter import converter_for, read_tensors
from converters.gemma import Gemma4

root = Path(sys.argv[1])
TOKENS = 10
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TEXT = dict(
    vocab_size=288, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2, head_dim=32,
    max_position_embeddings=2048, bos_token_id=None, eos_token_id=257, pad_token_id=0,
)
VISION = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)


def tokenizer_with(placeholder, **named):
    """One token for each byte. 258 to 260 are the named ones, in their order."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|start|>", "<|end|>", *named.values()])
    template = (
        "{% for message in messages %}<|start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}" + placeholder + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>", pad_token="<|end|>", extra_special_tokens=named)
    return dict(tokenizer=tokenizer, chat_template=template)


def qwen(kind, rotated, sections, **more):
    rope = dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=rotated, mrope_section=sections, mrope_interleaved=True)
    text = TEXT | more | dict(
        layer_types=[LINEAR, FULL] * 2, rope_parameters=rope,
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32, linear_value_head_dim=16,
    )
    vision = dict(depth=2, hidden_size=32, intermediate_size=64, num_heads=2, out_hidden_size=64, num_position_embeddings=49)
    config = hf.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, vision_start_token_id=258, image_token_id=259, vision_end_token_id=260, video_token_id=261
    )
    named = dict(vision_start_token="<|vision_start|>", image_token="<|image_pad|>", vision_end_token="<|vision_end|>", video_token="<|video_pad|>")
    pictures = hf.Qwen2VLImageProcessorPil(
        patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3, size=dict(shortest_edge=256**2, longest_edge=4096**2)
    )
    words = tokenizer_with("<|vision_start|><|image_pad|><|vision_end|>", **named)
    return config, hf.Qwen3VLProcessor(pictures, video_processor=hf.Qwen3VLVideoProcessor(), **words)


def gemma3():
    text = TEXT | dict(sliding_window=24, layer_types=[SLIDING, FULL] * 2, query_pre_attn_scalar=32)
    vision = VISION | dict(image_size=448, patch_size=14, vision_use_head=False)
    config = hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=64, boi_token_index=258, image_token_index=259, eoi_token_index=260)
    words = tokenizer_with("<start_of_image>", boi_token="<start_of_image>", image_token="<image_soft_token>", eoi_token="<end_of_image>")
    return config, hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(size=dict(height=448, width=448)), image_seq_length=64, **words)


def gemma4(kind, text, vision):
    text = TEXT | dict(sliding_window=24, layer_types=[SLIDING, FULL] * 2, global_head_dim=64, final_logit_softcapping=30.0) | text
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=vision, boi_token_id=258, image_token_id=259, eoi_token_id=260)
    words = tokenizer_with("<|image|>", boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>", audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
    if kind == "gemma4":
        return config, hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessorPil(), video_processor=hf.Gemma4VideoProcessor(), **words)
    parts = hf.Gemma4UnifiedAudioFeatureExtractor(), hf.Gemma4UnifiedImageProcessor()
    return config, hf.Gemma4UnifiedProcessor(*parts, video_processor=hf.Gemma4UnifiedVideoProcessor(), **words)


def resize_with_pillow(image, size, **_):
    resized = Image.fromarray(image.permute(1, 2, 0).numpy()).resize(size[::-1], Image.BICUBIC)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


# The unified model's processor has only torchvision's form, whose pixels differ from Pillow's by a step here and there.
torchvision.transforms.v2.functional.resize = resize_with_pillow
# The latest Pillow shrinks the height first if that is faster, and then rounds otherwise than its earlier versions.
at_once = Image.Image.resize
Image.Image.resize = lambda image, size, *how, **more: at_once(at_once(image, (size[0], image.height), *how, **more), size, *how, **more)

GEMMA4_VISION = VISION | dict(num_key_value_heads=2, head_dim=16, position_embedding_size=128)
MODELS = {
    "qwen3.5": lambda: qwen("qwen3_5", 0.5, [3, 3, 2]),
    # It rotates 8 values of each head, which fused attention can't.
    "qwen3.5-moe": lambda: qwen("qwen3_5_moe", 0.25, [2, 1, 1], num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32),
    "gemma3": gemma3,
    "gemma4-small": lambda: gemma4(
        "gemma4", dict(hidden_size_per_layer_input=32, vocab_size_per_layer_input=288, num_kv_shared_layers=2), GEMMA4_VISION | dict(use_clipped_linears=True)
    ),
    "gemma4-large": lambda: gemma4("gemma4", dict(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"), GEMMA4_VISION | dict(standardize=True)),
    # Its window holds a picture, as the published one does. A shorter one would not apply within a picture in this model alone.
    "gemma4-unified": lambda: gemma4("gemma4_unified", dict(sliding_window=300), dict(mm_embed_dim=32, output_proj_dims=32, mm_posemb_size=64)),
}


def draw_weights(model):
    for name, weight in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            weight.fill_(1.5 if name.endswith("_max") else -1.5)
        elif name.endswith("A_log"):
            weight.normal_(-4, 1)
        elif weight.ndim > 1:
            weight.normal_(0, 1.5 / (weight[0].numel() if "patch_embed.proj" in name or "patch_embedding" in name else weight.shape[-1]) ** 0.5)
        elif re.search(r"[qk]_norm", name):
            # Gemma 4 doesn't scale its scores, and a sharp softmax magnifies rounding.
            weight.mul_(0.6).add_(0.1 * torch.randn_like(weight))
        else:
            weight.add_(0.2 * torch.randn_like(weight))


def chats_about(number):
    """A part is a text, or a file's name. The second chat goes on from the first."""
    first = lambda picture: ["Look at this. ", picture, f"What is in it? {number}"]
    return {
        "one": [first("cat.png")],
        "later": [first("cat.png"), ["A cat."], ["rocket.jpg", "coins.png", "And in these?"]],
        "other": [first("mirrored.png")],
        "text": [[f"Look at this. What is in it? {number}"]],
    }


def answer(model, processor, turns):
    is_picture = lambda part: part.endswith((".png", ".jpg"))
    content = lambda parts: [{"type": "image"} if is_picture(part) else {"type": "text", "text": part} for part in parts]
    messages = [{"role": ["user", "assistant"][index % 2], "content": content(parts)} for index, parts in enumerate(turns)]
    images = [Image.open(root / part) for parts in turns for part in parts if is_picture(part)]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
    result = model.generate(**inputs, max_new_tokens=TOKENS, eos_token_id=9999, do_sample=False, output_logits=True, return_dict_in_generate=True)
    best = torch.cat(result.logits).log_softmax(-1).topk(2).values
    if (best[:, 0] - best[:, 1]).min() > 0.02:
        tokens = result.sequences[0, -TOKENS:].tolist()
        return {"turns": turns, "prompt_tokens": inputs["input_ids"].shape[1], "tokens": tokens, "logprobs": best[:, 0].tolist()}


def clear_answers(model, processor):
    """Chats whose best token leads at every step by more than rounding could change."""
    for number in range(100):
        answers = {}
        for name, turns in chats_about(number).items():
            answers[name] = answer(model, processor, turns)
            if not answers[name]:
                break
        else:
            return answers
    raise RuntimeError("no chats have clear answers")


def projector_tensors(folder, config):
    """As convert_hf_to_gguf.py --mmproj has them. The names are the gguf package's, where it has one."""
    by_channel = lambda values, side: np.moveaxis(values.reshape(*values.shape[:-1], side, side, 3), -1, -3)
    for name, values in read_tensors(folder):
        if not re.search("visual|vision|projector", name):
            continue
        name = name.replace("model.visual.", "visual.").replace("model.vision_tower.encoder.", "vision_model.model.")
        if config.model_type == "gemma3":
            name = re.sub(r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name).removeprefix("model.")
            name = name.replace("_weight", ".weight")
            yield name, values + 1 if "soft_emb_norm" in name else values
        elif name.endswith("patch_embed.proj.weight"):
            yield "v.patch_embd.weight", values[:, :, 0]
            yield "v.patch_embd.weight.1", values[:, :, 1]
        elif merger := re.search(r"merger\.(\w+)(.*)", name):
            yield {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[merger[1]] + merger[2], values
        elif "input_proj" in name:
            yield name, by_channel(values, 16)
        elif unified := re.search(r"\.(patch_ln1|patch_dense|patch_ln2|pos_norm)(\..*)", name):
            own = {"patch_ln1": "v.patch_norm.1", "patch_dense": "v.patch_embd", "patch_ln2": "v.patch_norm.2", "pos_norm": "v.patch_norm.3"}
            yield own[unified[1]] + unified[2], by_channel(values, 48).reshape(values.shape) if values.shape[-1] == 3 * 48**2 else values
        elif name.endswith("pos_embedding"):
            yield "v.position_embd.weight", values.swapaxes(0, 1)
        elif "embedding_projection" in name:
            yield "mm.input_projection.weight", values
        else:
            yield name.replace(".linear.", ".").replace("_table", "_table.weight"), np.atleast_1d(values)


def write_projector(folder, config, file):
    vision = config.vision_config.to_dict()
    writer = gguf.GGUFWriter(file, "clip")
    kinds = {"gemma3": "gemma3", "gemma4": "gemma4v", "gemma4_unified": "gemma4uv"}
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    add_kind = writer.add_clip_vision_projector_type if config.model_type.startswith("gemma4") else writer.add_clip_projector_type
    add_kind(kinds.get(config.model_type, "qwen3vl_merger"))
    layers = vision.get("depth") or vision.get("num_hidden_layers", 0)
    writer.add_vision_block_count(layers)
    writer.add_vision_embedding_length(32)
    writer.add_vision_head_count(2)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_image_size(vision.get("image_size", 224))
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    if "spatial_merge_size" in vision:
        writer.add_vision_spatial_merge_size(vision["spatial_merge_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    suffixes = [".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"]
    for name, values in projector_tensors(folder, config):
        stored = name if re.match(r"(v|mm)\.", name) else names.get_name(name, try_suffixes=suffixes)
        assert stored, name
        writer.add_tensor(stored, np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(folder, config):
    target = folder.with_name(f"{folder.name}-gguf")
    target.mkdir()
    converter = Gemma4(folder) if config.model_type == "gemma4_unified" else converter_for(folder)
    # What config.json had in transformers 4, or leaves out.
    converter.config |= dict(sliding_window_pattern=2, rope_local_base_freq=1e4, global_head_dim=64)
    converter.config.setdefault("hidden_size_per_layer_input", 0)
    converter.config.pop("num_global_key_value_heads", None)
    converter.rope = converter.rope.get(FULL, converter.rope)
    converter.write(target / "tiny-F32.gguf", "gpt-2")
    write_projector(folder, config, target / "mmproj-F32.gguf")


root.mkdir(parents=True)
photos = Path(skimage.__file__).parent / "data"
for name, source in {"cat.png": "chelsea.png", "rocket.jpg": "rocket.jpg", "coins.png": "coins.png"}.items():
    shutil.copy(photos / source, root / name)
ImageOps.mirror(Image.open(root / "cat.png")).save(root / "mirrored.png")
for name, make in MODELS.items():
    torch.manual_seed(1)
    config, processor = make()
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    draw_weights(model)
    model.save_pretrained(folder := root / name, save_original_format="moe" not in name)
    processor.save_pretrained(folder)
    (folder / "chats.json").write_text(json.dumps(clear_answers(model, processor)))
    write_gguf(folder, config)
