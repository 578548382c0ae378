"""A scripted policy that keeps to a request's grammar, and the check that a rollout is trained."""

from dataclasses import replace

from rollstream.engines.grammar import Grammars
from rollstream.engines.interface import Generation
from rollstream.schemas.rollouts import Segment, Trajectory
from rollstream.text.model_files import read_facts
from tests.support.clients.catalog import SECRET
from tests.support.gateway import chat_for
from tests.support.scripted import ScriptedEngine, trained_tokens

CONTEXT = 2**17  # a token is about a byte here


class GuidedEngine(ScriptedEngine):
    """Under a grammar, its replies have forced and free tokens, as a real engine's do."""

    def __init__(self, model):
        super().__init__(chat := chat_for(model))
        self.chat = chat
        self._grammars = Grammars(model, read_facts(model).vocab_size, chat.end_tokens)
        self.to_train = []
        """For each reply, its free tokens in the form of `trained_tokens`."""
        self.forbidden = []
        """Replies that their grammar does not allow."""

    def begin(self, replies):
        """Forgets the last rollout."""
        self.sampled, self.to_train = [], []
        for reply in replies:
            self.will_say(reply)

    async def generate(self, prompt, sampling, watch=None):
        reply = await super().generate(prompt, replace(sampling, grammar=None), watch)
        if sampling.grammar:
            guide = self._grammars.guide(sampling.grammar)
            tokens = reply.segments[0].tokens.tolist()
            if sum(map(guide.take, tokens)) < len(tokens):
                self.forbidden.append(self.chat.decode(tokens))
            reply = Generation(guide.split(reply.segments), reply.finish)
        self.to_train.append(trained_tokens([Segment(tokens=prompt), *reply.segments]))
        return reply


def assert_trained(record, engine, client):
    """Each reply was sampled once and is trained, and the note's text came after the first."""
    assert isinstance(record, Trajectory), record
    assert not engine.forbidden
    said = [engine.chat.decode(call.tokens).removesuffix("<|im_end|>") for call in engine.sampled]
    assert said == list(client.replies)
    assert all(engine.to_train), "a reply has no token to train"
    expected = sorted(token for reply in engine.to_train for token in reply)
    is_as_sampled = trained_tokens(record.segments) == expected  # too long to be shown
    assert is_as_sampled

    first, second = engine.sampled
    assert SECRET not in engine.chat.decode(first.prompt)
    assert SECRET in engine.chat.decode(second.prompt)
    history = first.prompt + first.tokens
    assert client.branches == (second.prompt[: len(history)] != history)
