"""From records to the samples of a run: tokenized once, fitted to a length, mixed, and split."""
