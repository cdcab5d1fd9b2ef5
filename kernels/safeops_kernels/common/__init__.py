"""What the kernel packages share. It imports none of them.

Varlen (cu_seqlens) is in `varlen`, GQA in `l2norm`, and the decode kernel in `recurrent`.
"""
