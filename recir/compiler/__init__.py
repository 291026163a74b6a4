"""From the IR to kernels: passes that make a plan, and its lowering to the kernel IR."""
