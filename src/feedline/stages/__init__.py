"""One file for each stage, with both its forms: on indexed data and on a stream."""
