"""The measures by which two embeddings are compared."""

DISTANCE_ORDERS = {"manhattan": 1, "euclidean": 2}
