"""A user's ONNX runtime. It is apart from user_kernels because its process needs no torch."""

import os

from onnx.backend.base import Backend, BackendRep
from onnx.reference import ReferenceEvaluator


class Prepared(BackendRep):
    def __init__(self, model):
        self.evaluator = ReferenceEvaluator(model)
        self.is_wrong = os.environ.get("USER_FAULT") and any(n.op_type == "Tanh" for n in model.graph.node)

    def run(self, inputs, **kwargs):
        outputs = self.evaluator.run(None, dict(zip(self.evaluator.input_names, inputs, strict=True)))
        return [output * 2 for output in outputs] if self.is_wrong else outputs


class Runtime(Backend):
    @classmethod
    def prepare(cls, model, device="CPU", **kwargs):
        return Prepared(model)
