"""Small models of real architectures, with random weights. Each function returns the work to check."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import compmode

WORKLOADS = {}
_TEXT = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2}
_DECODER = {**_TEXT, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


def _tokens(device, padded=False):
    ids = torch.randint(3, 256, (3, 24))
    mask = torch.arange(24) >= torch.tensor([[0], [5], [17]]) * padded
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def _training(model, loss_of, device, dtype, optimizer=torch.optim.AdamW, **options):
    """Two steps under autocast, as 16-bit training is done."""
    model.to(device).train()
    optimizer = optimizer(model.parameters(), lr=1e-3, **options)
    scaler = torch.amp.GradScaler(device, 1024.0, enabled=dtype == torch.float16 and device == "cuda")

    def train():
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                loss = loss_of(model)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return [loss, *model.parameters()]

    return train


def _gradients(model, output_of, device, dtype):
    """Forward and backward with the weights themselves in `dtype`."""
    model.to(device, dtype).train()

    def differentiate():
        output = output_of(model)
        output.backward(torch.randn(output.shape).to(output))
        return [output, *(weight.grad for weight in model.parameters() if weight.grad is not None)]

    return differentiate


def _inference(model, output_of, device, dtype):
    model.to(device, dtype).eval()
    return torch.inference_mode()(lambda: [output_of(model)])


def _generating(model, device, dtype, **options):
    inputs = _tokens(device, padded=True)
    return _inference(model, lambda m: m.generate(**inputs, max_new_tokens=4, **options), device, dtype)


def _language_loss(device, padded=False):
    inputs = _tokens(device, padded)
    return lambda model: model(**inputs, labels=inputs["input_ids"]).loss


@workload
def llama_sampling(device, dtype):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER))
    return _generating(model, device, dtype, do_sample=True, top_p=0.9)


@workload
def llama_additive_mask(device, dtype):
    """Left padding as a mask of `finfo.min`. Given only the padding, transformers makes a boolean one."""
    model, inputs = transformers.LlamaModel(transformers.LlamaConfig(**_DECODER)), _tokens(device, True)
    hidden = inputs["attention_mask"][:, None, None].expand(-1, 1, 24, -1).tril() == 0
    inputs["attention_mask"] = hidden.to(dtype) * torch.finfo(dtype).min
    return _inference(model, lambda m: m(**inputs).last_hidden_state, device, dtype)


@workload
def llama_training(device, dtype):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER))
    return _training(model, _language_loss(device), device, dtype, fused=device == "cuda")


@workload
def llama_padded_gradients(device, dtype):
    model, inputs = transformers.LlamaModel(transformers.LlamaConfig(**_DECODER)), _tokens(device, True)
    return _gradients(model, lambda m: m(**inputs).last_hidden_state, device, dtype)


@workload
def mixtral(device, dtype):
    config = transformers.MixtralConfig(**_DECODER, num_local_experts=4)
    return _generating(transformers.MixtralForCausalLM(config), device, dtype)


@workload
def mixtral_gradients(device, dtype):
    model = transformers.MixtralModel(transformers.MixtralConfig(**_DECODER, num_local_experts=4))
    inputs = _tokens(device)
    return _gradients(model, lambda m: m(**inputs).last_hidden_state, device, dtype)


@workload
def gpt2_training(device, dtype):
    config = transformers.GPT2Config(vocab_size=256, n_embd=128, n_layer=2, n_head=2, attn_pdrop=0)
    return _training(transformers.GPT2LMHeadModel(config), _language_loss(device), device, dtype)


@workload
def bert_training(device, dtype):
    config = transformers.BertConfig(**_TEXT, attention_probs_dropout_prob=0)
    return _training(transformers.BertForMaskedLM(config), _language_loss(device, True), device, dtype)


@workload
def t5_beam_search(device, dtype):
    config = transformers.T5Config(
        vocab_size=256, d_model=64, d_kv=32, d_ff=128, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    return _generating(transformers.T5ForConditionalGeneration(config), device, dtype, num_beams=2)


@workload
def mamba(device, dtype):
    model = transformers.MambaModel(
        transformers.MambaConfig(vocab_size=256, hidden_size=32, num_hidden_layers=1)
    )
    ids = _tokens(device)["input_ids"][:, :8]
    return _gradients(model, lambda m: m(ids).last_hidden_state, device, dtype)


def _classifier(config, size, device, dtype):
    model = transformers.AutoModelForImageClassification.from_config(config)
    images, labels = torch.randn(4, 3, size, size).to(device), torch.randint(2, (4,)).to(device)
    return _training(
        model, lambda m: m(images, labels=labels).loss, device, dtype, torch.optim.SGD, momentum=0.9
    )


@workload
def resnet_training(device, dtype):
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[64, 128], depths=[1, 1])
    return _classifier(config, 64, device, dtype)


@workload
def convnext_training(device, dtype):
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[32, 64], depths=[1, 1])
    return _classifier(config, 64, device, dtype)


@workload
def swin_training(device, dtype):
    config = transformers.SwinConfig(image_size=56, embed_dim=32, depths=[2, 1], num_heads=[2, 2])
    return _classifier(config, 56, device, dtype)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down, self.merge = self._block(3, 32), self._block(32, 64), self._block(96, 32)
        self.last = nn.ConvTranspose2d(32, 3, 2, stride=2)

    @staticmethod
    def _block(given, made):
        return nn.Sequential(nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(8, made), nn.SiLU())

    def forward(self, x):
        skip = self.first(x)
        up = F.interpolate(self.down(F.max_pool2d(skip, 2)), scale_factor=2, mode="bilinear")
        return self.last(self.merge(torch.cat([skip, up], 1)))


@workload
def unet_training(device, dtype):
    images, targets = torch.randn(2, 3, 32, 32).to(device), torch.randn(2, 3, 64, 64).to(device)
    return _training(UNet(), lambda m: F.mse_loss(m(images).float(), targets), device, dtype)


@workload
def unet_gradients(device, dtype):
    images = torch.randn(2, 3, 32, 32).to(device, dtype, memory_format=torch.channels_last)
    return _gradients(UNet(), lambda m: m(images), device, dtype)


@workload
def lstm_training(device, dtype):
    model, x = nn.LSTM(32, 48, 2, batch_first=True, bidirectional=True), torch.randn(4, 12, 32).to(device)
    return _training(model, lambda m: m(x)[0].float().square().mean(), device, dtype)


@workload
def packed_gru(device, dtype):
    x = nn.utils.rnn.pack_padded_sequence(torch.randn(9, 3, 16).to(device, dtype), [9, 6, 2])
    return _gradients(nn.GRU(16, 24, 2), lambda m: m(x)[0].data, device, dtype)


@workload
def recurrent_cells(device, dtype):
    cells, x = nn.ModuleList([nn.LSTMCell(16, 24), nn.GRUCell(24, 8)]), torch.randn(5, 16).to(device, dtype)
    return _gradients(cells, lambda m: m[1](m[0](x, m[0](x))[0]), device, dtype)


@workload
def transformer_encoder(device, dtype):
    layer = nn.TransformerEncoderLayer(64, 2, 96, activation="gelu", batch_first=True)
    x = torch.randn(2, 16, 64).to(device, dtype)
    return _inference(nn.TransformerEncoder(layer, 2), lambda m: m(x), device, dtype)


@workload
def long_sums(device, dtype):
    """Sizes at which libraries split a sum, on data that does not cancel."""
    a, b, rows = (torch.rand(shape).to(device, dtype) for shape in ((16, 16384), (16384, 32), (64, 4096)))
    return lambda: [a @ b, rows.cumsum(0), rows.cumsum(1), rows.mean(), rows.softmax(1), rows.var(1)]


@workload
def compiled(device, dtype):
    torch.compiler.reset()
    layer = nn.TransformerEncoderLayer(64, 2, 96, dropout=0.0, activation="gelu", batch_first=True)
    backend = compmode.checked_backend("aot_eager" if device == "sim" else "inductor")
    x = torch.randn(2, 16, 64).to(device, dtype)
    return _gradients(layer, lambda m: torch.compile(m, backend=backend)(x), device, dtype)
