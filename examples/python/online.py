"""Learns while it serves. A scripted user asks questions, and likes short replies."""

import rollstream

QUESTIONS = ["Is water wet?", "Is the sun cold?", "Can fish swim?", "Do cats fly?"]

recipe = {
    "run": {"name": "short-replies"},
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "gateway": {"port": 0},
    "rollout": {"max_new_tokens": 16},
    "train": {"steps": 1_000_000, "groups_per_step": 8, "lr": 1e-5},
}

with rollstream.start(recipe) as run:
    client = run.openai_client()
    for _ in range(3):
        version = run.version
        for question in QUESTIONS * 2:
            messages = [{"role": "user", "content": question}]
            answer = client.chat.completions.create(model="any", messages=messages)
            reply = answer.choices[0].message.content
            run.rate(-len(reply) / 100, response=answer.id)
        print(f"version {version} said: {reply!r}")
        run.wait_for(version=version + 1, timeout=600)
