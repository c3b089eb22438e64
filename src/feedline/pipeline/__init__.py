"""The frozen description of a pipeline, what its sources must do, and the requests for it."""
