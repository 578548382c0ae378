import { readFileSync } from "node:fs";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const read = tool({
  description: "Reads a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: async ({ path }) => readFileSync(path, "utf8"),
});
const { prompt } = JSON.parse(readFileSync(0, "utf8"));
const { text } = await generateText({
  model: openai("policy"),
  prompt,
  tools: { read },
  stopWhen: stepCountIs(5),
});
console.log(text);
