"""A Llama in the style of a port: other names, fused QKV, and its own rotary code."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, KV_HEADS, HIDDEN, LAYERS, VOCABULARY = 64, 4, 2, 128, 3, 200
HEAD = WIDTH // HEADS


def reference(deviation=0.1, layers=LAYERS):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "num_hidden_layers": layers}
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        initializer_range=deviation,
        **sizes,
    )
    return LlamaForCausalLM(config).eval()


class Norm(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.gain = nn.Parameter(theirs.weight.detach().clone())

    def forward(self, x):
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(
            x.dtype
        ) * self.gain


def linear(*theirs):
    weight = torch.cat([each.weight.detach() for each in theirs])
    made = nn.Linear(*weight.shape[::-1], bias=False)
    made.weight.data = weight
    return made


class Attention(nn.Module):
    theta = 10_000.0

    def __init__(self, theirs):
        super().__init__()
        self.qkv, self.out = linear(theirs.q_proj, theirs.k_proj, theirs.v_proj), linear(theirs.o_proj)

    def rotated(self, x):
        angles = torch.arange(x.shape[-2])[:, None] * self.theta ** -(torch.arange(0, HEAD, 2) / HEAD)
        (first, second), cos, sin = (
            x.float().chunk(2, -1),
            angles.cos().to(x.device),
            angles.sin().to(x.device),
        )
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (-1, HEAD)).transpose(1, 2).split((HEADS, KV_HEADS, KV_HEADS), 1)

    def forward(self, x):
        q, k, v = self.heads(x)
        mixed = F.scaled_dot_product_attention(
            self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Interleaved(Attention):
    """As Meta's own code has it: separate projections, whose rows are permuted for complex pairs."""

    def __init__(self, theirs):
        nn.Module.__init__(self)
        self.q, self.k, self.v, self.out = map(
            linear, (theirs.q_proj, theirs.k_proj, theirs.v_proj, theirs.o_proj)
        )
        for each in (self.q, self.k):
            each.weight.data = (
                each.weight.data.view(-1, 2, HEAD // 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)
            )

    def heads(self, x):
        q, k, v = (each(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return *(torch.cat((each[..., ::2], each[..., 1::2]), -1) for each in (q, k)), v


class FeedForward(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.w1, self.w3, self.w2 = map(linear, (theirs.gate_proj, theirs.up_proj, theirs.down_proj))

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, theirs, attention):
        super().__init__()
        self.ln1, self.attn = Norm(theirs.input_layernorm), attention(theirs.self_attn)
        self.ln2, self.ffn = Norm(theirs.post_attention_layernorm), FeedForward(theirs.mlp)

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.ffn(self.ln2(x))


class Port(nn.Module):
    def __init__(self, theirs, attention=Attention):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(theirs.model.embed_tokens.weight.detach().clone(), False)
        self.blocks = nn.ModuleList(Block(layer, attention) for layer in theirs.model.layers)
        self.ln, self.head = Norm(theirs.model.norm), linear(theirs.lm_head)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.ln(x))
