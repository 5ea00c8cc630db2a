"""The ops that round, written in torch so that the judge sees their steps.

A twin is used for a node only after a reference has given the same values on that node's inputs. One that
ignores an attribute is therefore harmless: it disagrees, and the reference is used instead. Each takes the
node and its inputs, with None for one that is left out.
"""

from compmode.onnx.twins import activations, composites, layers, resizing

TWINS = {
    **layers.TWINS,
    **activations.TWINS,
    **composites.TWINS,
    "Resize": resizing.resize,
    "Upsample": resizing.resize,
}
