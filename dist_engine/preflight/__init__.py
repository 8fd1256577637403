"""`check` and `plan`: what a start would do, worked out by the engine's own code without starting it."""
