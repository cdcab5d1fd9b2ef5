"""What the kernel packages share. It imports none of them."""
