"""How one matmul, one attention or the loss runs fast on a given device. None changes a result."""
