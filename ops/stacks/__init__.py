"""The software stacks that compile and launch kernels. Each has a folder of its own."""
