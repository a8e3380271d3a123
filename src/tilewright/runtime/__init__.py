"""The thread pool, buffers, the arena, and plans that run natively."""
