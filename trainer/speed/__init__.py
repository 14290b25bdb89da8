"""How a step is executed: the memory plan and meter, compiling, and several processes."""
