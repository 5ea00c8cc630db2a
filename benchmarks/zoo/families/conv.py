"""Convolution and pooling."""

import torch
import torch.nn.functional as F

from ..inputs import HALVES
from ..kernel import Kind, Op


def image(draw):
    n, c, h, w = draw.pick((1, 3, 17, 19), (2, 8, 9, 12), (1, 33, 7, 7), (2, 16, 5, 34))
    return draw.values(n, h, w, c).permute(0, 3, 1, 2).contiguous()


def conv_args(draw):
    x = image(draw)
    channels, filters = x.shape[1], draw.pick(5, 16, 35)
    weight = draw.weights(filters, channels, 3, 3, fan_in=9 * channels)
    return x, weight, draw.normal(filters, std=0.2), draw.pick(1, 2), 1


def channels_last_args(draw):
    x, *rest = conv_args(draw)
    return x.contiguous(memory_format=torch.channels_last), *rest


conv = Op(F.conv2d, conv_args)


@conv.healthy(Kind.REARRANGED, make_args=channels_last_args)
def conv_im2col(x, weight, bias, stride, padding):
    columns = F.unfold(x.float(), 3, padding=padding, stride=stride)
    out = weight.float().flatten(1) @ columns + bias.float()[:, None]
    height = (x.shape[2] + 2 * padding - 3) // stride + 1
    return out.unflatten(2, (height, -1)).to(x.dtype)


@conv.healthy(Kind.REARRANGED)
def conv_tap_by_tap(x, weight, bias, stride, padding):
    windows = F.pad(x.float(), (padding,) * 4).unfold(2, 3, stride).unfold(3, 3, stride)
    out = bias.float()[:, None, None]
    for i in range(3):
        for j in range(3):
            out = out + torch.einsum("nchw,oc->nohw", windows[..., i, j], weight[..., i, j].float())
    return out.to(x.dtype)


@conv.healthy(Kind.COMPOSITE, dtypes=HALVES)
def conv_bias_after_rounding(x, weight, bias, stride, padding):
    return F.conv2d(x.float(), weight.float(), None, stride, padding).to(x.dtype) + bias[:, None, None]


@conv.faulty(Kind.ARGUMENT, conv_im2col)
def conv_without_bias(x, weight, bias, stride, padding):
    return conv_im2col(x, weight, torch.zeros_like(bias), stride, padding)


@conv.faulty(Kind.ARGUMENT, conv_im2col)
def conv_pads_one_side(x, weight, bias, stride, padding):
    return conv_im2col(F.pad(x, (0, 2 * padding, 0, 2 * padding)), weight, bias, stride, 0)


@conv.faulty(Kind.PADDING, conv_im2col)
def conv_right_pad_reads_next_row(x, weight, bias, stride, padding):
    padded = F.pad(x, (padding,) * 4)
    padded[:, :, 1:-2, -1] = x[:, :, 1:, 0]
    return conv_im2col(padded, weight, bias, stride, 0)


@conv.faulty(Kind.LAYOUT, conv_im2col, make_args=channels_last_args)
def conv_nhwc_read_as_nchw(x, weight, bias, stride, padding):
    return conv_im2col(x.permute(0, 2, 3, 1).reshape(x.shape), weight, bias, stride, padding)


def pool_args(draw):
    return image(draw), 3, draw.pick(1, 2), 1


def _windows(x, size, stride, padding, fill):
    padded = F.pad(x, (padding,) * 4, value=fill)
    return padded.unfold(2, size, stride).unfold(3, size, stride).flatten(-2)


def average_inside(x, size, stride, padding):
    return F.avg_pool2d(x, size, stride, padding, count_include_pad=False)


avg_pool = Op(average_inside, pool_args)
max_pool = Op(F.max_pool2d, pool_args, exact=True)


@avg_pool.healthy(Kind.REARRANGED)
def avg_pool_by_reciprocal(x, size, stride, padding):
    count = _windows(torch.ones(x.shape), size, stride, padding, 0.0).sum(-1)
    return (_windows(x.float(), size, stride, padding, 0.0).sum(-1) * count.reciprocal()).to(x.dtype)


@avg_pool.faulty(Kind.PADDING, avg_pool_by_reciprocal)
def avg_pool_counts_padding(x, size, stride, padding):
    return (_windows(x.float(), size, stride, padding, 0.0).sum(-1) * (1 / size**2)).to(x.dtype)


@max_pool.healthy(Kind.LIMITS)
def max_pool_pads_with_finfo_min(x, size, stride, padding):
    return _windows(x, size, stride, padding, torch.finfo(x.dtype).min).amax(-1)


@max_pool.faulty(Kind.PADDING, max_pool_pads_with_finfo_min)
def max_pool_pads_with_zero(x, size, stride, padding):
    return _windows(x, size, stride, padding, 0.0).amax(-1)
