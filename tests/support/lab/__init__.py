"""Several machines on one Linux kernel, made of namespaces, with real sshds between them."""

from tests.support.lab.lab import UCX_OVER_TCP, Lab, missing_requirement
from tests.support.lab.machine import Machine

__all__ = ["UCX_OVER_TCP", "Lab", "Machine", "missing_requirement"]
