"""Small chat templates and chats."""

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TAG_PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"


def turns(body, ending=PROMPT):
    return "{% for m in messages %}" + body + "{% endfor %}" + ending


CHATML = turns("<|start|>{{ m.role + '\\n' + m.content }}<|end|>{{ '\\n' }}")
PLAIN = turns("<{{ m.role }}>{{ m.content }}<end>", TAG_PROMPT)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **columns):
    return [{"messages": list(messages), **columns}]
