"""Run a prompt's graph as a list of launches, for any number of tokens.

``products``, ``thin`` and ``fusions`` find what the tuned kernels take, ``planner`` gives every other node to a
generated ``row_kernel`` or to ``eager`` MLX ops, and ``runner`` replays the launches. ``batches`` first reduces the
graph of several sequences to that of one.
"""
