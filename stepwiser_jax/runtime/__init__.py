"""What every part stands on: settings, meshes, the run store and progress."""
