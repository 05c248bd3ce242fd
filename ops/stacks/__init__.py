"""The software stacks that compile and launch kernels. Each has a folder of its own."""

from ascendsim.ops.stacks.hccl.stack import HcclStack
from ascendsim.ops.stacks.library.stack import LibraryStack
from ascendsim.ops.stacks.pypto.stack import PyptoStack
from ascendsim.ops.stacks.stack import register
from ascendsim.ops.stacks.triton.stack import TritonStack

register(LibraryStack())
register(PyptoStack())
register(TritonStack())
register(HcclStack())
