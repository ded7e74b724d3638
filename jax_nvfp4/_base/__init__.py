"""What everything else stands on: checks of arguments, meshes, and the compiled extension."""
