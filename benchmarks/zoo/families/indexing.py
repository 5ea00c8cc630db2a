"""Gathers, scatters and copies."""

import torch
import torch.nn.functional as F

from ..inputs import FLOAT32, RAGGED
from ..kernel import Kind, Op
from ._device import as_dense


def lookup_args(draw):
    table = draw.matrix(((700, 100), (1100, 33), (2100, 40)))
    return draw.integers(0, len(table), draw.pick(9, 37, 130)), table


embedding = Op(F.embedding, lookup_args, exact=True)


@embedding.healthy(Kind.REARRANGED)
def embedding_flat_offsets(ids, table):
    width = table.shape[1]
    return table.flatten()[ids[:, None] * width + torch.arange(width)]


@embedding.faulty(Kind.INDEX_OVERFLOW, embedding_flat_offsets)
def embedding_15_bit_offsets(ids, table):
    width = table.shape[1]
    return table.flatten()[(ids[:, None] * width + torch.arange(width)) & 0x7FFF]


@embedding.faulty(Kind.NARROW_INTEGERS, embedding_flat_offsets)
def embedding_ids_through_bfloat16(ids, table):
    return embedding_flat_offsets(ids.bfloat16().long().clamp(max=len(table) - 1), table)


@embedding.faulty(Kind.NARROW, embedding_flat_offsets, dtypes=FLOAT32)
def embedding_table_cached_in_bfloat16(ids, table):
    return embedding_flat_offsets(ids, table.bfloat16()).float()


def sliced(draw):
    return (draw.matrix(RAGGED[1:])[1:, 3:],)


copy = Op(torch.clone, sliced, exact=True)


@copy.healthy(Kind.REARRANGED)
def copy_row_by_row(x):
    return torch.stack(list(x))


@copy.faulty(Kind.LAYOUT, copy_row_by_row)
def copy_ignores_row_stride(x):
    return torch.stack(list(as_dense(x)))


@copy.faulty(Kind.LAYOUT, copy_row_by_row)
def copy_ignores_storage_offset(x):
    return torch.stack(list(x.as_strided(x.shape, x.stride(), 0)))


transpose = Op(lambda x: x.T.contiguous(), lambda draw: (draw.matrix(RAGGED),), exact=True)


@transpose.faulty(Kind.STRUCTURE, lambda x: x.T.flatten().view(x.shape[::-1]), dtypes=FLOAT32)
def transpose_keeps_the_old_shape(x):
    return x.T.flatten().view(x.shape)


def scatter_args(draw):
    x = draw.matrix(RAGGED)
    return x, 1, draw.integers(0, x.shape[1], len(x), 40), draw.values(len(x), 40)


scatter = Op(torch.scatter, scatter_args, exact=True)


@scatter.healthy(Kind.DUPLICATES)
def scatter_first_writer_wins(x, dim, index, source):
    return x.scatter(dim, index.flip(dim), source.flip(dim))


# Blends are no candidate's value, in whichever order the writers ran.
@scatter.faulty(Kind.RACE, scatter_first_writer_wins, ranges=("normal", "positive", "large"))
def scatter_sums_duplicates(x, dim, index, source):
    return x.scatter_reduce(dim, index, source, "sum", include_self=False)


def row_updates(draw):
    x = draw.matrix(RAGGED[1:])
    count = draw.pick(20, 150)
    return x, draw.integers(0, len(x), count), draw.values(count, x.shape[1])


@Op(lambda x, index, rows: x.index_put((index,), rows), row_updates).healthy(Kind.DUPLICATES)
def index_put_backwards(x, index, rows):
    out = x.clone()
    for position in reversed(range(len(index))):
        out[index[position]] = rows[position]
    return out


index_add = Op(lambda x, index, rows: x.index_add(0, index, rows), row_updates)


@index_add.healthy(Kind.REARRANGED)
def index_add_by_matmul(x, index, rows):
    return (x.float() + F.one_hot(index, len(x)).float().T @ rows.float()).to(x.dtype)


@index_add.faulty(Kind.RACE, lambda x, index, rows: x.float().index_add(0, index, rows.float()).to(x.dtype))
def index_add_without_atomics(x, index, rows):
    out = x.float().clone()
    for target, updated in zip(index, out[index] + rows.float(), strict=True):
        out[target] = updated
    return out.to(x.dtype)
