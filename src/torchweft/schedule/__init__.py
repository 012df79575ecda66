"""From stages to kernels: inlining, layouts, loop order, fusion and the memory plan."""
