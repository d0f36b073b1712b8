import gguf
import numpy as np
from converter import Converter


class Llama(Converter):
    model_types = ["llama"]
    arch = gguf.MODEL_ARCH.LLAMA
    interleaves = True

    def tensors(self):
        if self.rope_type == "llama3":
            rope = self.rope
            waves = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, self.head_size, 2) / self.head_size)
            turns = rope["original_max_position_embeddings"] / waves
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            yield "rope_freqs.weight", 1 / (kept + (1 - kept) / rope["factor"])
        yield from super().tensors()


class Mistral(Llama):
    model_types = ["mistral"]
    arch = gguf.MODEL_ARCH.MISTRAL3


class SmolLM3(Llama):
    model_types = ["smollm3"]
    arch = gguf.MODEL_ARCH.SMOLLM3
