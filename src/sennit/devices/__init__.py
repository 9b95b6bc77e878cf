"""Where arrays lie and where code runs: placement, staging, meshes and processes."""
