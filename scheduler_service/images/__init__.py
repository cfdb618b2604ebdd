"""Image files, and what a model's processor makes of them. The service never imports this."""
