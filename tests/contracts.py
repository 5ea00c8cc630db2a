"""A contract for import-linter, which by itself sees neither attributes nor the parts of another package."""

import ast
from pathlib import Path

import torch
from importlinter import Contract, ContractCheck, fields, output

_OWNERS = (
    torch.Tensor,
    torch.UntypedStorage(),
    torch.nn.Module(),
    torch.ops.aten.add.Tensor,
    torch.ops.aten.add,
)
_ATTRIBUTES = {name for owner in _OWNERS for name in dir(owner)} | {"_op_dk"}


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
        elif isinstance(node, ast.Attribute) and _is_private(node.attr):
            names = [ast.unparse(node)]
            if node.attr in _ATTRIBUTES and not names[0].startswith(("self.", "torch.")):
                yield node.lineno, names[0]
        else:
            continue
        for name in names:
            first, *rest = name.split(".")
            # An op's name is its schema's, and no Python detail.
            if first == "ctypes" or (
                first == "torch" and rest[:1] != ["ops"] and any(map(_is_private, rest))
            ):
                yield node.lineno, name


class NoPrivateNames(Contract):
    except_in = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        allowed = tuple(name.replace(".", "/") for name in self.except_in)
        paths = (path for path in Path("compmode").rglob("*.py") if not path.as_posix().startswith(allowed))
        found = [f"{path}:{line}: {name}" for path in paths for line, name in private_names(path.read_text())]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
