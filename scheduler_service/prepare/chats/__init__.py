"""From a chat as its owner wrote it to a rendered text whose targets are known and checked."""
