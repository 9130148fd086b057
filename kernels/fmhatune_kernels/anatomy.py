"""The first release's names for `fmhatune_kernels.cost`."""

from fmhatune_kernels.cost import Chip, KernelCost, Work

Anatomy = KernelCost

__all__ = ["Anatomy", "Chip", "Work"]
