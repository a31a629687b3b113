"""The interfaces that the engine works with: `Source`, a stream's `Inputs`, `Transform` and `Executor`."""
