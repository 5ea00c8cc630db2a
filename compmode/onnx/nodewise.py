"""Runs a model one node at a time, each as one call, with a reproducer in the layout of ONNX's own tests."""

from __future__ import annotations

import contextlib
import functools
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper

from compmode.capture.call import Bundle, Call, RunFailed
from compmode.checks.captured import Args, Kwargs, Variant
from compmode.compat import dispatch
from compmode.config.options import Options
from compmode.core import backend, formats
from compmode.core.formats import Format
from compmode.judge import drift
from compmode.judge.case import Arithmetic, NoVerdict, Right, Unchecked, Verdict
from compmode.onnx import arrays, cutting, ops
from compmode.onnx.cutting import Piece
from compmode.onnx.model import Model, Node, nested, with_last_uses
from compmode.onnx.providers import provider_of
from compmode.onnx.references import Golden, References, run_alone
from compmode.onnx.runtime import Runtime
from compmode.onnx.torch_goldens import TORCH_GOLDENS
from compmode.ops.ambiguity import Outputs
from compmode.session.session import Session
from compmode.workers.process import NoResult

# Tensor cores truncate their operands to TF32, which errs as much as rounding to one bit fewer does.
_TRUNCATED_TF32 = replace(formats.TF32, name="truncated tf32", bits=formats.TF32.bits - 1)
# Only literals are filled in, so no name in a model can become code.
_TEST = string.Template('''"""Runs the model in the folder of this file's name."""

from pathlib import Path

import compmode.onnx

CASE = Path(__file__).with_suffix("")
RUNTIME = $runtime
REFERENCE = $reference


def test_model():
    assert "" not in (RUNTIME, REFERENCE), "put your backend in place of the empty name above"
    run = compmode.onnx.compare(
        CASE / "model.onnx", CASE, runtime=RUNTIME, reference=REFERENCE, on_mismatch="raise", report=False,
        timeout=$timeout, precision=$precision, profile=$profile
    )
    assert run.ok, run.summary()
''')


@dataclass(frozen=True)
class NodeRun:
    """What the check of the whole model needs to know of a node that has run."""

    source: Runtime | None  # the reference that it passed against
    format: Format
    draws: bool
    discontinuous: bool


class Values(dict[str, Any]):
    """The live values. A weight is read on first use."""

    def __init__(self, model: Model, feeds: Mapping[str, Any]) -> None:
        super().__init__(feeds)
        self._model = model

    def __missing__(self, name: str) -> Any:
        self[name] = self._model.constant(name)
        return self[name]


class Nodewise:
    def __init__(
        self,
        session: Session,
        model: Model,
        feeds: Mapping[str, Any],
        runtime: Runtime,
        references: References,
    ) -> None:
        self.session = session
        self.model = model
        self.feeds = feeds
        self.runtime = runtime
        self.references = references
        self.values = Values(model, feeds)
        self.static = model.constants.keys() - feeds.keys()  # known once the inputs' shapes are
        self.node_runs: dict[Node, NodeRun] = {}  # of the nodes whose outputs are the runtime's own
        self.dtypes: dict[str, Any] = {}  # of the float tensors that nodes gave
        self.has_hung = False
        self._profile = backend.profile_named(session.options.profile or provider_of(runtime.spec).profile)
        self._stood_in: set[str] = set()

    def run(self, progress: Callable[[int, int], None]) -> None:
        lost: set[str] = set()
        for place, (node, unneeded) in enumerate(with_last_uses(self.model.nodes, self.model.outputs)):
            progress(place, len(self.model.nodes))
            if lost.intersection(node.inputs):
                outputs = None
                leave_unchecked(self.session, node.op, node.name, "nothing could compute its input")
            else:
                outputs = self._check_node(node, {name: self.values[name] for name in node.inputs})
            if outputs is None:
                lost.update(node.outputs)
            else:
                self.values.update(zip(node.outputs, outputs, strict=True))
                self.dtypes |= {n: self.values[n].dtype for n in node.outputs if ops.is_float(self.values[n])}
            for name in unneeded:
                self.values.pop(name, None)
        if self._stood_in:
            listed = ", ".join(sorted(self._stood_in))
            self.session.remark("stand-in", f"onnxruntime stood in for ONNX's reference in: {listed}")

    def arithmetic(self, format: Format, node: Node | None = None) -> Arithmetic:
        """What the runtime may use for values of this format, in one node or in any."""
        profile = self._profile
        if format.bits and profile.precision:
            format = formats.narrowest((format, profile.precision))
        matmul, convolution = profile.operands("matmul", format), profile.operands("convolution", format)
        if matmul and node is not None and self._hides_a_product(node):
            return Arithmetic(_TRUNCATED_TF32)
        return Arithmetic(format, matmul=matmul, convolution=convolution)

    def _hides_a_product(self, node: Node) -> bool:
        """The judge finds the products in a torch golden, but cannot see into a reference's run."""
        traits = (trait for inner in nested([node.proto]) for trait in self._profile.traits_of(inner.op_type))
        return node.standard_op not in TORCH_GOLDENS and any(trait.kind == "tf32" for trait in traits)

    def _check_node(self, node: Node, given: dict[str, Any]) -> list[Any] | None:
        session, attempt = self.session, _Attempt(self, node, given)
        draws = ops.draws(node, given)
        if node.standard_op in ("Shape", "Size") or (not draws and self.static.issuperset(node.inputs)):
            self.static.update(node.outputs)
        try:
            result, verdict = session.submit(attempt.call())
        except RunFailed:
            return attempt.from_golden()
        if attempt.golden.source is not None and attempt.golden.source is self.references.stand_in:
            self._stood_in.add(node.op)
        # It fell back to the reference, or gave what the next node must not get.
        if attempt.outputs is None or not attempt.is_well_formed():
            return attempt.from_golden()
        op_options = session.selection.choose(node.op, node.name)
        vouched = (
            not isinstance(verdict, Unchecked) and op_options.known is None and op_options.checker is None
        )
        dtypes = arrays.format_of([*given.values(), *attempt.outputs])
        format = formats.narrowest((dtypes, ops.inner_format(node)))
        format = (
            formats.narrowest((format, op_options.declared.precision or format)) if format.bits else format
        )
        discontinuous = ops.discontinuous(node) and any(map(ops.is_float, given.values()))
        self.node_runs[node] = NodeRun(
            attempt.golden.source if vouched else None, format, draws, discontinuous
        )
        # These are the runtime's own arrays, which the shadows follow, unless they were repaired.
        results = [result] if len(node.outputs) == 1 else result
        return [
            new if arrays.is_readable(old) else old for old, new in zip(attempt.outputs, results, strict=True)
        ]


class _Attempt:
    """One node on the runtime."""

    def __init__(self, nodewise: Nodewise, node: Node, given: dict[str, Any]) -> None:
        self._nodewise = nodewise
        self._node = node
        self._given = given
        self._piece = cutting.cut(nodewise.model, [node], given, node.outputs, nodewise.static)
        self._dtypes = self._piece.dtypes()
        self.golden = Golden(nodewise.references, node, given)
        self.outputs: list[Any] | None = None

    def call(self) -> Call:
        node, given, nodewise = self._node, self._given, self._nodewise
        resolve = ops.resolver_for(node, nodewise.model.opsets.get("", 0), given, self._dtypes)
        exact, inner = ops.is_exact(node, given, self._dtypes), ops.inner_format(node)
        hidden_draws = resolve is None and ops.draws(node, given)
        variant = Variant(self.golden, exact=exact, as_aten=self.golden.as_aten, resolve=resolve, pure=True)
        return Call(
            node.op,
            [value if arrays.is_readable(value) else None for value in given.values()],
            {},
            self._run,
            () if hidden_draws else [variant],
            no_golden="its body draws random numbers",
            argument_names=node.inputs,
            casts=node.standard_op in ops.CASTS,
            discontinuous=ops.discontinuous(node),
            backend=lambda format, _: nodewise.arithmetic(formats.narrowest((format, inner)), node),
            check_dtypes=self._check_dtypes,
            on_cpu=lambda: None,
            node=node.name,
            bundle=lambda: reproducer(nodewise, self._piece, self.from_golden()),
        )

    def from_golden(self) -> list[Any] | None:
        return self._expected if isinstance(self._expected, list) else None

    @functools.cached_property
    def _expected(self) -> list[Any] | Unchecked:
        try:
            return self.golden.in_dtypes(self._dtypes)
        except NoVerdict as reason:
            return Unchecked(str(reason))

    def is_well_formed(self) -> bool:
        assert self.outputs is not None
        right_form = self.golden.form in (None, arrays.form(self.outputs))
        return right_form and self._wrong_dtype() is None

    def _run(self) -> Any:
        nodewise, node = self._nodewise, self._node
        try:
            outputs = run_alone(
                nodewise.runtime, nodewise.model, node, self._given, nodewise.static, piece=self._piece
            )
        except NoResult as failure:
            nodewise.has_hung |= failure.how == "hang"
            raise RunFailed(
                f"{nodewise.runtime.name}: {failure}", failure.kind, self._excuse(failure)
            ) from None
        if len(outputs) != len(node.outputs):
            raise RunFailed(
                f"it gave {len(outputs)} outputs, and the node has {len(node.outputs)}", "structure"
            )
        self.outputs = outputs
        return arrays.as_result(outputs)

    def _excuse(self, failure: NoResult) -> str:
        """An error is the right answer to an index out of range, and so is a hang to an endless loop."""
        if failure.how in ("panic", "abort") or not isinstance(self._expected, Unchecked):
            return ""
        if failure.how == "declined" and not self.golden.rejects_inputs:
            return ""
        name = self._nodewise.runtime.name
        return f"its inputs may be invalid: it fails on {name} ({failure}), and {self._expected.reason}"

    def _wrong_dtype(self) -> int | None:
        pairs = enumerate(zip(self.outputs or (), self._dtypes, strict=False))
        return next((p for p, (v, d) in pairs if d is not None and getattr(v, "dtype", d) != d), None)

    def _check_dtypes(
        self, args: Args, kwargs: Kwargs, actual: Outputs, goldens: Outputs
    ) -> tuple[int, str, torch.dtype] | None:
        place = self._wrong_dtype()
        if place is None or len(actual) != len(self._dtypes):
            return None
        wanted = self._dtypes[place].name
        return place, f"the op gives {wanted}", getattr(torch, wanted, goldens[place].dtype)


def quiet_verdict(call: Call, options: Options) -> Verdict:
    """The local verdict, of which no run hears."""
    session = Session(replace(options, levels=("local",)), quiet=True, explains=False)
    with contextlib.closing(session):
        return session.submit(call)[1]


def leave_unchecked(session: Session, op: str, node: str, reason: str) -> None:
    session.execute(Call(op, [], {}, lambda: None, no_golden=reason, dispatched=True, node=node))


def reproducer(nodewise: Nodewise, piece: Piece, expected: Sequence[Any] | None) -> Bundle:
    """`expected` is None if no reference can run the model."""
    model = onnx.ModelProto()
    model.CopyFrom(piece.proto)
    files = {}
    for place, value in enumerate(value for value in model.graph.input if value.name in piece.feeds):
        files[f"test_data_set_0/input_{place}.pb"] = _serialized(value, piece.feeds[value.name])
    for place, (value, array) in enumerate(zip(model.graph.output, expected or (), strict=False)):
        # The checker wants a rank.
        if hasattr(array, "dtype") and not value.type.tensor_type.HasField("shape"):
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, [None] * array.ndim))
        files[f"test_data_set_0/output_{place}.pb"] = _serialized(value, array)
    files["model.onnx"] = model.SerializeToString()
    test = _TEST.substitute(
        runtime=repr(nodewise.runtime.spec),
        reference=repr(nodewise.references.first.spec),
        timeout=repr(nodewise.runtime.timeout),
        precision=repr(
            {pattern: format.name for pattern, format in nodewise.session.options.precision} or None
        ),
        profile=repr(nodewise.session.options.profile or None),
    )
    return Bundle(test, files)


def _serialized(declared: onnx.ValueInfoProto, value: Any) -> bytes:
    if declared.type.HasField("optional_type"):
        return bytes(numpy_helper.from_optional(value, declared.name).SerializeToString())
    if isinstance(value, list):
        return bytes(numpy_helper.from_list(value, declared.name).SerializeToString())
    return bytes(numpy_helper.from_array(value, declared.name).SerializeToString())


def recheck(
    runtime: Runtime, proto: onnx.ModelProto, feeds: Mapping[str, Any], actual: list[Any], expected: list[Any]
) -> Verdict:
    """For a conformance case that missed its stored output, which is only one right answer."""
    given_dtypes, dtypes = ([getattr(value, "dtype", None) for value in side] for side in (actual, expected))
    if arrays.form(actual) != arrays.form(expected) or list(map(str, given_dtypes)) != list(map(str, dtypes)):
        return Unchecked("its outputs have other shapes or dtypes")
    model = Model(proto)
    if len(model.nodes) != 1 or not all(name in feeds for name in model.nodes[0].inputs):
        return Unchecked("it is not a single node")
    node = model.nodes[0]
    given = {name: feeds[name] for name in node.inputs}
    resolve = ops.resolver_for(node, model.opsets.get("", 0), given, dtypes)
    format = arrays.format_of([*given.values(), *expected])
    # The reference is sometimes wrong itself, so it may excuse only an error of rounding's size.
    is_near = all(
        arrays.agree(one, other, formats.EXACT) or arrays.error(one, other, format)[0] <= drift.limit(format)
        for one, other in zip(actual, expected, strict=True)
    )
    draws = ops.draws(node, given)
    if not (resolve if draws else is_near):
        return Unchecked("neither rounding nor chance could explain it")
    with References(model, runtime, None) as references, dispatch.on_host():
        exact = ops.is_exact(node, given, dtypes)
        variant = Variant(Golden(references, node, given), exact=exact, resolve=resolve, pure=True)
        args = [value if arrays.is_readable(value) else None for value in given.values()]
        call = Call(node.op, args, {}, lambda: arrays.as_result(actual), [variant], node=node.name)
        verdict = quiet_verdict(call, Options())
    how = "another random stream" if draws else "within rounding"
    return replace(verdict, overruled=how) if isinstance(verdict, Right) else verdict
