import gguf
from converter import Converter


class Lfm2(Converter):
    model_types = ["lfm2"]
    arch = gguf.MODEL_ARCH.LFM2

    def settings(self):
        config, keys = self.config, gguf.Keys
        return super().settings() | {
            keys.Attention.HEAD_COUNT_KV: [0 if kind == "conv" else self.key_heads for kind in config["layer_types"]],
            keys.Attention.LAYERNORM_RMS_EPS: config["norm_eps"],
            keys.ShortConv.L_CACHE: config["conv_L_cache"],
        }

    def convert(self, name, values):
        yield name, values.squeeze()
