"""How a matmul, attention or the loss runs fast on a given device. The model imports none of them."""
