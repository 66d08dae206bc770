"""The GPU's runner: a whole graph as one kernel launch.

``prepare`` rewrites the graph, ``schedule`` cuts it into phases, ``phases`` writes each through ``values``, ``tiles``
and ``body``, ``program`` joins them into a kernel, and ``runner`` launches it.
"""

from backend_cuda.compiler.megakernel.runner import Megakernel as build

__all__ = ["build"]
