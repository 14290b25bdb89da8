"""Training in several processes, as torchrun starts them. With one process, little happens here."""
