"""The step that turns videos into clips. Its own steps are those of `stoker.image`."""
