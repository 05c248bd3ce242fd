"""Ops in which each element of the result needs only its own operands."""

from ascendsim.ops.catalogue.common import BINARY, FLOATS, NUMBERS, UNARY
from ascendsim.ops.catalogue.elementwise.declaring import Routine, elementwise

__all__ = ["BINARY", "FLOATS", "NUMBERS", "UNARY", "Routine", "elementwise"]
