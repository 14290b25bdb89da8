"""Files -> records -> tokens -> cache -> steps -> micro-batches."""
