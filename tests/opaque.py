"""Programs for devices whose tensors have no storage. Each takes a 4 x 6 tensor on the device."""

import torch


def _fill_a_row(x):
    x[1] = 7
    return x


def _copy_to_a_column(x):
    x[:, 1] = torch.ones(4, device=x.device)
    return x


def _write_the_base_of_a_view(x):
    view = x[1:, ::2]
    x.mul_(3)
    return view + 1


def _write_a_view_of_a_view(x):
    other = x[2]
    x.t()[1:4].unsqueeze(0).add_(0.5)
    return x + other


def _write_a_new_tensor(x):
    made = torch.zeros(4, 6, device=x.device)
    made.view(-1)[3:9] = x[2]
    return made[:2]


def _write_chunks(x):
    left, right = x.chunk(2, 1)
    left.sub_(right)
    return x


def _write_out(x):
    torch.add(x[0], x[1], out=x[3])
    return x


def _write_by_index(x):
    x[torch.tensor([0, 2], device=x.device)] = -1.0
    return x


VIEWS = {
    "a slice": lambda x: x[1:3, 2:] * 2,
    "a chain of views": lambda x: x.t()[1:].unsqueeze(0).expand(2, -1, -1).reshape(2, -1) - 1,
    **{
        program.__name__.strip("_").replace("_", " "): program
        for program in (
            _fill_a_row,
            _copy_to_a_column,
            _write_the_base_of_a_view,
            _write_a_view_of_a_view,
            _write_a_new_tensor,
            _write_chunks,
            _write_out,
            _write_by_index,
        )
    },
}


def through_views(name, device):
    return VIEWS[name](torch.arange(24.0).view(4, 6).to(device) + 1).cpu()
