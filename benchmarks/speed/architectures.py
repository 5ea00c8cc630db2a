"""Twenty small models of different families, with random weights."""

import torch
import transformers

from benchmarks.device.workloads import UNet

_LAYER = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
_TEXT = {**_LAYER, "vocab_size": 2000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 64}
_SPACE = {"vocab_size": 2000, "hidden_size": 128, "num_hidden_layers": 1}
_WHISPER = {"vocab_size": 2000, "d_model": 256, "max_source_positions": 200, "decoder_start_token_id": 1}
_WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 512}


def _tokens(length=128):
    tokens = torch.randint(3, 2000, (2, length))
    return {"input_ids": tokens, "labels": tokens}


def _images(size=112):
    return {"pixel_values": torch.randn(2, 3, size, size), "labels": torch.randint(2, (2,))}


def _speech(name, *shape):
    return {name: torch.randn(2, *shape), "labels": torch.randint(3, 32, (2, 12))}


def _from_config(name, inputs, **sizes):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes)), inputs, lambda output: output.loss


# Each gives a model, its keyword arguments, and the loss of its output.
ARCHITECTURES = {
    "Llama": lambda: _from_config("LlamaForCausalLM", _tokens(), **_DECODER),
    "Gemma 2": lambda: _from_config("Gemma2ForCausalLM", _tokens(), **_DECODER, sliding_window=64),
    "GPT-2": lambda: _from_config(
        "GPT2LMHeadModel", _tokens(), vocab_size=2000, n_embd=256, n_layer=1, n_head=4
    ),
    "BLOOM": lambda: _from_config(
        "BloomForCausalLM", _tokens(), vocab_size=2000, hidden_size=256, n_layer=1, n_head=4
    ),
    "BERT": lambda: _from_config("BertForMaskedLM", _tokens(), **_TEXT),
    "DeBERTa": lambda: _from_config(
        "DebertaV2ForMaskedLM", _tokens(), **_TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"]
    ),
    "T5": lambda: _from_config(
        "T5ForConditionalGeneration",
        _tokens(),
        **{"vocab_size": 2000, "d_model": 256, "d_ff": 512, "num_layers": 1, "num_heads": 4},
        decoder_start_token_id=0,
    ),
    "Mixtral": lambda: _from_config("MixtralForCausalLM", _tokens(), **_DECODER, num_local_experts=4),
    "Qwen3-MoE": lambda: _from_config(
        "Qwen3MoeForCausalLM", _tokens(), **_DECODER, num_experts=16, moe_intermediate_size=64
    ),
    "Mamba": lambda: _from_config("MambaForCausalLM", _tokens(32), **_SPACE),
    "Mamba-2": lambda: _from_config(
        "Mamba2ForCausalLM", _tokens(64), **_SPACE, num_heads=4, n_groups=1, state_size=16, chunk_size=32
    ),
    "ViT": lambda: _from_config("ViTForImageClassification", _images(224), **_LAYER),
    "Swin": lambda: _from_config(
        "SwinForImageClassification", _images(), image_size=112, depths=[2, 1], num_heads=[3, 6]
    ),
    "ResNet": lambda: _from_config(
        "ResNetForImageClassification", _images(), hidden_sizes=[128, 256], depths=[1, 1]
    ),
    "ConvNeXt": lambda: _from_config(
        "ConvNextForImageClassification", _images(), num_stages=2, hidden_sizes=[96, 192], depths=[1, 1]
    ),
    "MobileNetV2": lambda: _from_config(
        "MobileNetV2ForImageClassification", _images(96), depth_multiplier=0.35
    ),
    "Whisper": lambda: _from_config(
        "WhisperForConditionalGeneration", _speech("input_features", 80, 400), **_WHISPER
    ),
    "wav2vec 2.0": lambda: _from_config(
        "Wav2Vec2ForCTC", _speech("input_values", 16_000), **_LAYER, conv_dim=[64] * 7, layerdrop=0.0
    ),
    "UNet": lambda: (UNet(), {"x": torch.randn(2, 3, 48, 48)}, lambda output: output.square().mean()),
    "LSTM": lambda: (
        torch.nn.LSTM(128, 256, 2),
        {"input": torch.randn(32, 8, 128)},
        lambda output: output[0].square().mean(),
    ),
}
