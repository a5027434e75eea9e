"""A decoder of the Llama family with a key-value cache. As a script, it saves one for export.

python examples/decoder.py OUTPUT_DIRECTORY [CHECKPOINT_DIRECTORY]

The checkpoint has config.json and model.safetensors, as HuggingFaceTB/SmolLM2-135M-Instruct does, and needs the package
safetensors. Without one, the decoder is tiny and has random weights.
"""

import json
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 - lets safetensors return bfloat16 arrays
import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.static import InputSpec

TINY_CONFIG = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
}


def create_linear(input_width, output_width):
    return nn.Linear(input_width, output_width, bias_attr=False)


def rotate_features(x, cos, sin):
    first, second = paddle.chunk(x, 2, axis=-1)
    return x * cos + paddle.concat([-second, first], axis=-1) * sin


class RmsNorm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.epsilon = config["rms_norm_eps"]
        self.weight = self.create_parameter([config["hidden_size"]], default_initializer=nn.initializer.Constant(1))

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon) * self.weight


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, inner_width = config["hidden_size"], config["intermediate_size"]
        self.head_size = width // config["num_attention_heads"]
        self.group_size = config["num_attention_heads"] // config["num_key_value_heads"]
        self.input_layernorm, self.post_attention_layernorm = RmsNorm(config), RmsNorm(config)
        self.q_proj, self.o_proj = create_linear(width, width), create_linear(width, width)
        self.k_proj, self.v_proj = (create_linear(width, width // self.group_size) for _ in range(2))
        self.gate_proj, self.up_proj = create_linear(width, inner_width), create_linear(width, inner_width)
        self.down_proj = create_linear(inner_width, width)

    def split_heads(self, x):
        return x.reshape([0, 0, x.shape[2] // self.head_size, self.head_size]).transpose([0, 2, 1, 3])

    def repeat_heads(self, x):
        copies = x.unsqueeze(2).expand([-1, -1, self.group_size, -1, -1])
        return copies.flatten(1, 2)

    def forward(self, x, cos, sin, mask, past_key, past_value):
        normalized = self.input_layernorm(x)
        query = rotate_features(self.split_heads(self.q_proj(normalized)), cos, sin)
        key = paddle.concat([past_key, rotate_features(self.split_heads(self.k_proj(normalized)), cos, sin)], axis=2)
        value = paddle.concat([past_value, self.split_heads(self.v_proj(normalized))], axis=2)
        scores = paddle.matmul(query, self.repeat_heads(key), transpose_y=True) * self.head_size**-0.5
        context = paddle.matmul(functional.softmax(scores + mask), self.repeat_heads(value))
        x = x + self.o_proj(context.transpose([0, 2, 1, 3]).reshape(paddle.shape(x)))
        normalized = self.post_attention_layernorm(x)
        return x + self.down_proj(functional.silu(self.gate_proj(normalized)) * self.up_proj(normalized)), key, value


class Decoder(nn.Layer):
    """Returns the logits of every position, then a key and a value cache for each block."""

    def __init__(self, config):
        super().__init__()
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.cache_shape = [None, config["num_key_value_heads"], None, self.head_size]
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.LayerList([Block(config) for _ in range(config["num_hidden_layers"])])
        self.norm = RmsNorm(config)
        frequencies = float(config["rope_theta"]) ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = np.outer(np.arange(config["max_position_embeddings"]), np.tile(frequencies, 2))
        self.register_buffer("cos", paddle.to_tensor(np.cos(angles), "float32"))
        self.register_buffer("sin", paddle.to_tensor(np.sin(angles), "float32"))

    def forward(self, input_ids, attention_mask, position_ids, caches):
        batch, length = paddle.shape(input_ids)[0], paddle.shape(input_ids)[1]
        total_length = paddle.shape(attention_mask)[1]
        cos = functional.embedding(position_ids, self.cos).reshape([batch, 1, length, self.head_size])
        sin = functional.embedding(position_ids, self.sin).reshape([batch, 1, length, self.head_size])
        is_causal = paddle.arange(total_length) <= paddle.arange(total_length - length, total_length).unsqueeze(1)
        is_visible = paddle.logical_and(is_causal, attention_mask.unsqueeze([1, 2]) > 0)
        mask = (is_visible.astype("float32") - 1) * 1e30
        x, presents = self.embed_tokens(input_ids), []
        for index, layer in enumerate(self.layers):
            x, key, value = layer(x, cos, sin, mask, caches[2 * index], caches[2 * index + 1])
            presents += [key, value]
        return [paddle.matmul(self.norm(x), self.embed_tokens.weight, transpose_y=True), *presents]

    def create_input_spec(self):
        names = [f"past_{kind}_{index}" for index in range(len(self.layers)) for kind in ("key", "value")]
        return [
            *(InputSpec([None, None], "int64", name) for name in ("input_ids", "attention_mask", "position_ids")),
            [InputSpec(self.cache_shape, "float32", name) for name in names],
        ]


def load_decoder(checkpoint_directory):
    from safetensors.numpy import load_file

    decoder = Decoder(json.loads((checkpoint_directory / "config.json").read_text()))
    parameters = dict(decoder.named_parameters())
    for name, array in load_file(checkpoint_directory / "model.safetensors").items():
        parameter = parameters.pop(name.removeprefix("model.").replace("self_attn.", "").replace("mlp.", ""))
        parameter.set_value(np.ascontiguousarray(array.T if "_proj" in name else array, "float32"))
    assert not parameters, f"the checkpoint lacks {list(parameters)}"
    return decoder


if __name__ == "__main__":
    paddle.seed(0)
    model = load_decoder(Path(sys.argv[2])) if len(sys.argv) > 2 else Decoder(TINY_CONFIG)
    model.eval()
    static_model = paddle.jit.to_static(model, input_spec=model.create_input_spec(), full_graph=True)
    paddle.jit.save(static_model, str(Path(sys.argv[1], "model")))
