"""For each block, a function from a `Setup` to its inputs, reference results and contenders."""
