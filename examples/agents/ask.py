"""An agent as a command. It knows nothing of Rollstream, and the recipe's reward scores it."""

import json
import sys

from openai import OpenAI

task = json.load(sys.stdin)
question = {"role": "user", "content": task["prompt"]}
print(OpenAI().chat.completions.create(model="any", messages=[question]).choices[0].message.content)
