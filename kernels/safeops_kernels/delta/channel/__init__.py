"""A decay for each key channel: GLA, and with beta, KDA.

The decay now stands inside each dot product, `Σ_d q_id k_jd decay_ijd`, so it can't be applied to a
product's result. `wy` finds those scores by `levels`, and stores q and k with their lead and tail
applied. From there on the delta rule's kernels scan, and split time.
"""
