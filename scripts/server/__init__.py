"""The parts of serve_openai_api.py."""
