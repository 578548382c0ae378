// Sends a file of records, each keyed by its group:  node produce.mjs RUN_FOLDER FILE
import { readFileSync } from "node:fs";
import kafkajs from "kafkajs";

const [folder, file] = process.argv.slice(2);
const { name, bootstrap } = JSON.parse(readFileSync(`${folder}/run.json`, "utf8"));
const lines = readFileSync(file, "utf8").split("\n").filter(Boolean);

const producer = new kafkajs.Kafka({ brokers: bootstrap.split(",") }).producer({
  createPartitioner: kafkajs.Partitioners.DefaultPartitioner,
});
await producer.connect();
await producer.send({
  topic: `${name}.trajectories`,
  messages: lines.map((line) => ({ key: JSON.parse(line).group, value: line })),
});
await producer.disconnect();
console.log(`sent ${lines.length} records`);
