"""State machines over tokens. Only `problem` can be imported without Triton."""
