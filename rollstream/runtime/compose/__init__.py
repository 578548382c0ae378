"""What the containers of compose.yaml run: the work of `up`, with Docker as the supervisor."""
