"""The parts of a Transformer, over tokens packed without padding."""
