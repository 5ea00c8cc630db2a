"""Faults planted under PyTorch's dispatcher, where a backend's own would be."""

import contextlib
import warnings

import torch
import torch.distributed as dist

CPU = torch.device("cpu")


@contextlib.contextmanager
def kernel(name, function, key="CPU"):
    namespace, _, op = name.partition("::")
    with torch.library._scoped_library(namespace, "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            library.impl(op, function, key)
        yield


def all_reduce(before=None, after=None):
    """Gloo's all_reduce, but it sums whatever it is asked for. The functions may then change each tensor."""

    def summing(tensors, group, reduce_op, sparse_indices, async_op=True, timeout=-1):
        for tensor in tensors if before else ():
            before(tensor)
        work = dist.ProcessGroup.unbox(group)._get_backend(CPU).allreduce(tensors)
        for tensor in tensors if after else ():
            work.wait()
            after(tensor)
        return tensors, work.boxed()

    return kernel("c10d::allreduce_", summing)


def all_gather_that_loses_its_tail():
    def gather(output, given, group, async_op=True, timeout=-1):
        work = dist.ProcessGroup.unbox(group)._get_backend(CPU)._allgather_base(output, given)
        work.wait()
        output.view(-1)[-2:] = 0
        return output, work.boxed()

    return kernel("c10d::_allgather_base_", gather)


def reduce_scatter_of_the_next_rank():
    def scatter(outputs, inputs, group, reduce_op, async_op=True, timeout=-1):
        group, total = dist.ProcessGroup.unbox(group), torch.stack(inputs[0])
        work = group._get_backend(CPU).allreduce([total])
        work.wait()
        outputs[0].copy_(total[(group.rank() + 1) % group.size()])
        return outputs, work.boxed()

    return kernel("c10d::reduce_scatter_", scatter)


def broadcast_from_rank_0():
    def broadcast(tensors, group, root_rank, root_tensor, async_op=True, timeout=-1):
        work = dist.ProcessGroup.unbox(group)._get_backend(CPU).broadcast(tensors[0], 0)
        return tensors, work.boxed()

    return kernel("c10d::broadcast_", broadcast)


def rough_gelu(planted=True):
    """In float32 only: the golden is the float64 kernel."""

    def gelu(x, approximate="none"):
        return x * (torch.sigmoid(1.702 * x) if x.dtype == torch.float32 else torch.special.ndtr(x))

    return kernel("aten::gelu", gelu) if planted else contextlib.nullcontext()


def averaging_hook(group, bucket):
    """For DDP: has the backend average the gradients."""
    work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


class Wrapper(dist.ProcessGroup):
    """A process group in Python, round the world's. It divides when it is waited for, unless it forgets."""

    def __init__(self, forgets=False):
        super().__init__(dist.get_rank(), dist.get_world_size())
        self.forgets = forgets

    def allreduce(self, tensors, opts=None):
        divides = opts is not None and opts.reduceOp == dist.ReduceOp.AVG and not self.forgets
        return _Dividing(dist.group.WORLD.allreduce(tensors), tensors, self.size() if divides else 1)

    def allgather(self, outputs, inputs, opts):
        return dist.group.WORLD._get_backend(CPU).allgather(outputs, inputs, opts)

    def broadcast(self, tensors, opts):
        return dist.group.WORLD.broadcast(tensors, opts)

    def getBackendName(self):
        return "wrapper"


class _Dividing(dist.Work):
    def __init__(self, work, tensors, divisor):
        super().__init__()
        self._work, self._tensors, self._divisor = work, tensors, divisor

    def wait(self, timeout=None):
        self._work.wait()
        self._tensors[0].div_(self._divisor)
        return True

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._tensors)
        return future
