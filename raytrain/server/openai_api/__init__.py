"""The requests and the answers of OpenAI's API, for text from a run's model."""
