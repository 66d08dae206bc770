"""A decode step's graph as one kernel launch.

``schedule`` cuts the graph into phases. ``tasks`` has ``phases`` write the code of each, and ``dependencies`` checks
their waits. ``table`` lays out their arguments, and ``source`` joins them into a kernel. ``assembly`` does all that in
turn, and ``runner`` launches the result.
"""

from backend_cuda.compiler.megakernel.runner import Megakernel as build

__all__ = ["build"]
