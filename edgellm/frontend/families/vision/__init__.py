"""Vision towers: what their processors give, and the trace of `get_image_features` as a program."""
