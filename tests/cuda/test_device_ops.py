"""Real calls of the ops that only CUDA has: each must be checked, and pass."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.out_dtype import out_dtype
from torch.utils._pytree import tree_leaves

import compmode
from tests.cuda.test_cuda import NEEDS_GPU

pytestmark = NEEDS_GPU
aten = torch.ops.aten
BOTH = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])


def rand(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device="cuda").to(dtype).requires_grad_(grad)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def backward(result):
    outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.requires_grad]
    torch.autograd.backward(outputs, [torch.randn_like(x) for x in outputs])


@contextlib.contextmanager
def checked(*ops):
    with compmode.comparison_mode(devices="cuda", require=[f"*{op}*" for op in ops], diagnose=0) as run:
        yield
    assert run.ok, run.summary()


def needs_capability(major):
    if torch.cuda.get_device_capability()[0] != major:
        pytest.skip(f"needs compute capability {major}")


@BOTH
@pytest.mark.parametrize(
    ("build", "lengths"),
    [
        (partial(nn.LSTM, 8, 12, 2, batch_first=True, bidirectional=True), None),
        (partial(nn.LSTM, 8, 12, proj_size=5), None),
        (partial(nn.GRU, 8, 12, bias=False, bidirectional=True), [5, 3, 2]),
        (partial(nn.RNN, 8, 12), None),
        (partial(nn.RNN, 8, 12, nonlinearity="relu"), None),
    ],
    ids=["lstm", "projected", "packed gru", "tanh", "relu"],
)
def test_rnn(build, lengths, dtype):
    module, x = build().to(dtype), rand(5, 3, 8, dtype=dtype, grad=True)
    with checked("_cudnn_rnn_flatten_weight", "_cudnn_rnn.", "_cudnn_rnn_backward"):
        backward(module.cuda()(nn.utils.rnn.pack_padded_sequence(x, lengths) if lengths else x))


def test_rnn_with_dropout_is_unchecked_and_no_alarm():
    module = nn.LSTM(8, 12, 2, dropout=0.5).cuda()
    with compmode.comparison_mode(devices="cuda") as run:
        backward(module(rand(5, 3, 8)))
    assert not run.mismatches, run.summary()
    assert "dropout between layers" in run.summary()


@BOTH
def test_cells(dtype):
    x, h, c = (rand(4, n, dtype=dtype, grad=True) for n in (8, 12, 12))
    lstm, gru = nn.LSTMCell(8, 12).to("cuda", dtype), nn.GRUCell(8, 12).to("cuda", dtype)
    with checked("lstm_cell_backward", "gru_cell_backward"):
        backward([lstm(x, (h, c)), gru(x, h)])


@BOTH
def test_sync_batch_norm(dtype):
    x, grad = rand(2, 4, 6, 5, 5, dtype=dtype)
    weight, bias, counts = rand(6), rand(6), ints(100, 50)
    with checked("gather_stats_with_counts", "batch_norm_backward_elemt"):
        ranks = [torch.batch_norm_stats(each, 1e-5) for each in (x, x[:2] * 2 + 1)]
        given = x, *map(torch.stack, zip(*ranks, strict=True)), rand(6), rand(6).abs(), 0.1, 1e-5
        torch.batch_norm_gather_stats(*given, 100)
        saved = torch.batch_norm_gather_stats_with_counts(*given, counts.float())
        torch.batch_norm_elemt(x, weight, bias, *saved, 1e-5)
        torch.batch_norm_backward_reduce(grad, x, *saved, weight, False, True, False)
        sums = torch.batch_norm_backward_reduce(grad, x, *saved, weight, True, True, True)[:2]
        torch.batch_norm_backward_elemt(grad, x, *saved, weight, *sums, counts)


def operands(*shapes):
    return [rand(*shape, 16, dtype=torch.float16, grad=True) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "window", [{}, {"window_size_left": 3, "window_size_right": 1}], ids=["all", "window"]
)
def test_flash_attention(causal, window):
    packed = *operands((40, 2), (50, 1), (50, 1)), ints(0, 5, 17, 40), ints(0, 9, 21, 50), 23, 29
    dense = *operands((2, 7, 2), (2, 11, 2), (2, 11, 2)), None, None, 7, 11
    with checked("_flash_attention_forward", "_flash_attention_backward"):
        for given in (packed, dense):
            backward(aten._flash_attention_forward(*given, 0.0, causal, False, **window)[0])


def test_varlen_attn():
    varlen, starts = pytest.importorskip("torch.nn.attention.varlen"), ints(0, 5, 17, 40)
    with checked("_varlen_attn.", "_varlen_attn_backward"):
        backward(varlen.varlen_attn(*operands(*[(40, 2)] * 3), starts, starts, 23, 23))


@pytest.mark.parametrize("mask_type", [0, 1, 2])
def test_efficient_attention(mask_type):
    packed = (
        *operands((1, 40, 2), (1, 50, 2), (1, 50, 2)),
        None,
        ints(0, 5, 17, 40),
        ints(0, 9, 21, 50),
        23,
        29,
    )
    dense = *operands((2, 8, 2), (2, 16, 2), (2, 16, 2), (2, 2, 8)), None, None, None, None
    with checked("_efficient_attention_forward", "_efficient_attention_backward"):
        for given in (packed, dense):
            backward(aten._efficient_attention_forward(*given, 0.0, mask_type, True)[0])
        aten._efficient_attention_forward(*dense, 0.0, 2, window_size=4)


@pytest.mark.parametrize("is_packed", [False, True])
def test_cudnn_attention(is_packed):
    needs_capability(9)
    packed = *operands(*[(40, 2)] * 3), None, ints(0, 5, 17, 40), ints(0, 5, 17, 40), 23, 23
    dense = *operands((2, 2, 8), (2, 2, 12), (2, 2, 12)), None, None, None, 8, 12
    with checked("_cudnn_attention_forward", "_cudnn_attention_backward"):
        backward(aten._cudnn_attention_forward(*(packed if is_packed else dense), True, 0.0, True)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_grouped_mm_with_rows_to_spare(dtype):
    x, weights = rand(48, 32, dtype=dtype, grad=True), rand(3, 32, 16, dtype=dtype, grad=True)
    with checked("_grouped_mm"):
        torch.autograd.grad(
            torch._grouped_mm(x, weights, ints(8, 8, 32)), (x, weights), rand(48, 16, dtype=dtype)
        )


@pytest.mark.parametrize(
    ("left", "right", "scales", "offs"),
    [
        ((64, 32), (3, 16, 32), [(64,), (3, 16)], (16, 16, 48)),
        ((3, 16, 32), (64, 32), [(3, 16), (64,)], (16, 16, 48)),
        ((16, 48), (32, 48), [(48,), (96,)], (16, 32, 48)),
        ((3, 16, 32), (3, 16, 32), [(3, 16), (3, 16)], None),
    ],
)
def test_scaled_grouped_mm(left, right, scales, offs):
    needs_capability(9)
    a, b = rand(*left, dtype=torch.float8_e4m3fn), rand(*right, dtype=torch.float8_e4m3fn).mT
    scale_a, scale_b, offs = rand(*scales[0]).abs(), rand(*scales[1]).abs(), offs and ints(*offs)
    with checked("_scaled_grouped_mm"):
        torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype=torch.bfloat16)
        if hasattr(F, "scaled_grouped_mm"):
            F.scaled_grouped_mm(
                a, b, scale_a, F.ScalingType.RowWise, scale_b, F.ScalingType.RowWise, offs=offs
            )


@pytest.mark.parametrize("tiles", [2, 4, 8])
def test_int4_weights(tiles):
    x, scales = rand(4, 256, dtype=torch.bfloat16), rand(8, 24, 2, dtype=torch.bfloat16)
    pairs = torch.randint(256, (24, 128), device="cuda").byte()
    with checked("_convert_weight_to_int4pack", "_weight_int4pack_mm"):
        torch._weight_int4pack_mm(x, torch._convert_weight_to_int4pack(pairs, tiles), 32, scales)


def test_products_with_an_output_dtype():
    a, b = rand(2, 32, 32) * 30
    with checked("out_dtype", "mm.dtype_out"):
        out_dtype(aten.mm.default, torch.int32, a.char(), b.char().T)
        aten.mm.dtype_out(a.half(), b.half(), torch.float32, out=rand(32, 32))


@BOTH
def test_cudnn_convolutions(dtype):
    x, z, weight, bias = (rand(*shape, dtype=dtype) for shape in [(1, 8, 8, 8)] * 2 + [(8, 8, 3, 3), (8,)])
    ones = (1, 1), (1, 1), (1, 1)
    with checked("cudnn_convolution_add_relu", "_conv_depthwise2d"):
        torch.cudnn_convolution_relu(x, weight, bias, *ones, 1)
        torch.cudnn_convolution_add_relu(x, weight, z, 0.5, bias, *ones, 1)
        aten.cudnn_convolution(x, weight, (1, 1), (2, 2), (1, 1), 1, False, False, False)
        aten.cudnn_convolution_transpose(x, weight, (1, 1), (1, 0), (2, 2), (1, 1), 1, False, False, False)
        aten._conv_depthwise2d(x, weight[:, :1].contiguous(), (3, 3), bias, *ones)


def test_cudnn_grids():
    with checked("cudnn_grid_sampler_backward", "cudnn_affine_grid_generator_backward"):
        grid = torch.cudnn_affine_grid_generator(rand(2, 2, 3, grad=True), 2, 3, 5, 6)
        backward(torch.cudnn_grid_sampler(rand(2, 3, 9, 9, grad=True), grid))


def test_ctc_loss():
    logits, targets = rand(20, 3, 6, grad=True), torch.randint(1, 6, (12,), dtype=torch.int32)
    with checked("_cudnn_ctc_loss"):
        backward(F.ctc_loss(logits.log_softmax(-1), targets, [20] * 3, [3, 4, 5]))
        backward(F.ctc_loss(logits.log_softmax(-1), targets.cuda(), ints(20, 20, 20), ints(3, 4, 5)))


@BOTH
def test_backward_ops_with_buffers_of_their_own(dtype):
    x, target = (
        rand(2, 4, dtype=dtype, grad=True),
        torch.tensor([[3, 0, -1, 1], [1, 2, -1, 0]], device="cuda"),
    )
    with checked("log_sigmoid_backward", "multilabel_margin_loss_backward"):
        backward([F.logsigmoid(x), F.multilabel_margin_loss(x, target)])


def test_integer_histogram():
    with checked("histc"):
        torch.histc(torch.randint(9, (50,), device="cuda").int(), 8, 0, 7)
