"""Behind `dyncp prepare`: text or chats in, tokenized Arrow out. Needs the `hf` extra."""
