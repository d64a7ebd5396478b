"""Runs a computation shard by shard, whatever kind of mesh its operands are on.

Batch entries and heads are independent, so they stay where they are. Any other axis is gathered.
"""
