"""OpenAI's protocol over a `Service`: HTTP only. It needs the `serve` extra."""
