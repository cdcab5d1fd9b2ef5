"""Matrix products for decode steps, whose time goes to reading the weights."""
