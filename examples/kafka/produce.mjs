// Sends a file of records, each keyed by its group:  node produce.mjs RUN_FOLDER FILE
import { readFileSync } from "node:fs";
import kafkajs from "kafkajs";

const [folder, file] = process.argv.slice(2);
const linesOf = (path) => readFileSync(path, "utf8").split("\n").filter(Boolean);
const { name } = JSON.parse(readFileSync(`${folder}/run.json`, "utf8"));
const login = Object.fromEntries(linesOf(`${folder}/client.properties`).map((l) => l.split("=")));
const lines = linesOf(file);

const producer = new kafkajs.Kafka({
  brokers: [login["bootstrap.servers"]],
  sasl: { mechanism: "plain", username: login["sasl.username"], password: login["sasl.password"] },
}).producer({ createPartitioner: kafkajs.Partitioners.DefaultPartitioner });
await producer.connect();
await producer.send({
  topic: `${name}.trajectories`,
  messages: lines.map((line) => ({ key: JSON.parse(line).group, value: line })),
});
await producer.disconnect();
console.log(`sent ${lines.length} records`);
