"""The three interfaces that the engine works with: `Source`, `Transform` and `Executor`."""
