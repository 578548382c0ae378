"""A real broker with ACLs, and a port for each kind of TLS and SASL."""

import asyncio
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from aiokafka.admin import NewTopic
from aiokafka.protocol.admin import CreateAclsRequest, DescribeAclsRequest

from rollstream.log.broker import new_cluster_id, prepare_node
from rollstream.log.cluster import Cluster
from rollstream.log.ports import LOOPBACK, free_ports
from tests.support.certificates import Authority

USER, PASSWORD, KEY_PASSWORD = "alice", "pw-7f3a91c2e5", "key-pw-40b8d6"
SESSION_SECONDS = 3
"""After this the broker hangs up on a SASL connection."""

TOKEN_FILE = """
import base64, json, time

def jwt(seconds):
    claims = {"sub": "alice", "exp": time.time() + seconds}
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)

def token():
    return jwt(4)

async def token_later():
    return jwt(4), 4

def expired():
    return jwt(-60)

def broken():
    raise OSError("the provider refused the client secret " + "s3" + "cret")
"""
_PROTOCOLS = {
    "PLAINTEXT": "PLAINTEXT",
    "CONTROLLER": "PLAINTEXT",
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "SASL": "SASL_SSL",
    "CLEAR": "SASL_PLAINTEXT",
}
_SECURITY = "org.apache.kafka.common.security"
_SCRAM = f"{_SECURITY}.scram.ScramLoginModule required;"
_KINDS = {"topic": 2, "group": 3, "cluster": 4, "transactional-id": 5}
_OPERATIONS = {"Read": 3, "Write": 4, "Create": 5, "Delete": 6, "Alter": 7, "Describe": 8}
_OPERATIONS |= {"DescribeConfigs": 10, "AlterConfigs": 11}
_LITERAL, _PREFIXED, _ALLOW = 3, 4, 3


class SecureBroker:
    def __init__(self, folder):
        self.folder = folder
        ports = free_ports(len(_PROTOCOLS))
        self.address = {n: f"{LOOPBACK}:{p}" for n, p in zip(_PROTOCOLS, ports, strict=True)}
        self.authority = Authority(folder, "authority")
        self.certificate, self.key = self.authority.issue(USER, password=KEY_PASSWORD)
        self.tokens = folder / "kafka_tokens.py"
        self.tokens.write_text(TOKEN_FILE)
        self.administrator = Cluster(self.address["PLAINTEXT"], 120)

    def settings(self, port, **keys):
        """The recipe's `kafka` block."""
        trust = {} if port == "CLEAR" else {"ca_file": self.authority.file}
        return {"bootstrap": self.address[port]} | trust | keys

    async def allow(self, rights):
        async with self.administrator.admin() as admin:
            for operations, kind, name, *_ in rights:
                pattern = _PREFIXED if name.endswith("*") else _LITERAL
                resource = (_KINDS[kind], name.rstrip("*"), pattern)
                for operation in operations:
                    entry = (f"User:{USER}", "*", _OPERATIONS[operation], _ALLOW)
                    answer = await admin._send_request(CreateAclsRequest(*resource, *entry))
                    assert answer.creation_responses[0][0] == 0
                    # The broker hears of it from the controller.
                    question = DescribeAclsRequest(*resource, *entry)
                    while not (await admin._send_request(question)).resources:
                        await asyncio.sleep(0.01)

    async def create(self, topics):
        """`topics` gives each one's partitions and settings."""
        new = [NewTopic(name, n, 1, topic_configs=own) for name, (n, own) in topics.items()]
        async with self.administrator.admin() as admin:
            assert not any(code for _, code, *_ in (await admin.create_topics(new)).topic_errors)
            while not topics.keys() <= set(await admin.list_topics()):
                await asyncio.sleep(0.02)

    def _properties(self):
        store = self.folder / "store.pem"
        store.write_text("".join(Path(each).read_text() for each in self.authority.issue("broker")))
        listeners = ",".join(f"{name}://{address}" for name, address in self.address.items())
        sasl = "listener.name.sasl"
        return {
            "listeners": listeners,
            "advertised.listeners": listeners,
            "inter.broker.listener.name": "PLAINTEXT",
            "listener.security.protocol.map": ",".join(map(":".join, _PROTOCOLS.items())),
            "num.network.threads": 1,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": store.name,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": Path(self.authority.file).name,
            "listener.name.mutual.ssl.client.auth": "required",
            "connections.max.reauth.ms": SESSION_SECONDS * 1000,
            "sasl.enabled.mechanisms": "SCRAM-SHA-256",
            "listener.name.clear.scram-sha-256.sasl.jaas.config": _SCRAM,
            f"{sasl}.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            f"{sasl}.scram-sha-256.sasl.jaas.config": _SCRAM,
            f"{sasl}.scram-sha-512.sasl.jaas.config": _SCRAM,
            f"{sasl}.plain.sasl.jaas.config": f"{_SECURITY}.plain.PlainLoginModule required "
            f'user_{USER}="{PASSWORD}";',
            f"{sasl}.oauthbearer.sasl.jaas.config": f"{_SECURITY}.oauthbearer."
            'OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";',
        }


@contextmanager
def secure_broker(folder, **settings):
    broker, cluster_id = SecureBroker(folder), new_cluster_id()
    nodes = {1: (broker.address["PLAINTEXT"], broker.address["CONTROLLER"])}
    command = prepare_node(folder, print, 1, nodes, cluster_id, broker._properties() | settings)
    # Once more, now with the users of SCRAM.
    shutil.rmtree(folder / "data")
    users = [f"-SSCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)]
    arguments = ["format", f"--cluster-id={cluster_id}", "--config=server.properties", *users]
    tool = [*command[:-2], "kafka.tools.StorageTool"]
    subprocess.run([*tool, *arguments], cwd=folder, check=True)
    with (folder / "broker.log").open("w") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        asyncio.run(broker.allow([(["Describe"], "topic", "warm-up")]))
        yield broker
    finally:
        process.kill()
        process.wait()
