import json
import sys
from pathlib import Path

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_trace_processors
from agents.tracing.processors import BatchTraceProcessor, ConsoleSpanExporter


@function_tool
def read(path: str) -> str:
    """Reads a file."""
    return Path(path).read_text()


agent = Agent(name="reader", tools=[read], output_type=int)


async def run(task, base_url, api_key):
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    return (await Runner.run(agent, task["prompt"], run_config=config)).final_output


if __name__ == "__main__":
    if "--print-traces" in sys.argv:
        set_trace_processors([BatchTraceProcessor(ConsoleSpanExporter())])
    print(Runner.run_sync(agent, json.load(sys.stdin)["prompt"]).final_output)
