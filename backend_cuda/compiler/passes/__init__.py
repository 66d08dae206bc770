"""What is done to a graph before code is written for it.

``prepare`` lists the rewrite rules, which ``rewrite`` applies. ``fusion`` has the rules for what shares a phase.
"""
