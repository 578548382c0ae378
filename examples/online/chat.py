"""A chat that knows nothing of Rollstream. OPENAI_BASE_URL and OPENAI_API_KEY point it there."""

import sys

from openai import OpenAI

client, history = OpenAI(), []
print("Type a message, or Ctrl-D to end.", file=sys.stderr)
for line in sys.stdin:
    history.append({"role": "user", "content": line.strip()})
    reply = ""
    for chunk in client.chat.completions.create(model="any", messages=history, stream=True):
        text = chunk.choices[0].delta.content or ""
        print(text, end="", flush=True)
        reply += text
    print()
    history.append({"role": "assistant", "content": reply})
