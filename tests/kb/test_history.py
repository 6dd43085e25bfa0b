"""Stateful property test: arbitrary change sequences are checked against a reference model of sets."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kbgate.kb.facts import Fact
from kbgate.linking.linker import Linker
from tests.kb.helpers import apply_edit, import_facts, make_kb, make_numbered_facts

INITIAL_FACT_COUNT = 25  # chosen so that only some changes recompile the index
NAMES = ["山海", "纸月亮", "雾港"]
names = st.sampled_from(NAMES)
types = st.sampled_from(["song", "film"])


class ReferenceState(NamedTuple):
    facts: frozenset = frozenset()  # of (name, type, source)
    removed: frozenset = frozenset()
    blocked: frozenset = frozenset()

    def get_visible_facts(self):
        return {
            (name, raw_type, source)
            for name, raw_type, source in self.facts
            if name not in self.blocked and (source == "manual" or name not in self.removed)
        }


def assert_links(linker, state):
    for name in NAMES:
        matches = [fact for fact in state.get_visible_facts() if fact[0] == name]
        expected = [({raw_type for _, raw_type, _ in matches}, {source for *_, source in matches})] if matches else []
        assert [(set(mention.types), set(mention.sources)) for mention in linker.link(name)] == expected


class HistoryMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.kb = make_kb(Path(self.directory.name), make_numbered_facts(INITIAL_FACT_COUNT))
        self.linker = Linker(self.kb)
        self.state = ReferenceState()
        self.states = {1: self.state}
        self.undo_stacks = {1: []}

    def teardown(self):
        self.directory.cleanup()

    def record_state(self, state, undo_stack=None):
        latest = max(self.states)
        if self.kb.version > latest:
            self.states[latest + 1] = state
            self.undo_stacks[latest + 1] = [*self.undo_stacks[latest], latest] if undo_stack is None else undo_stack
        else:
            assert state.get_visible_facts() == self.state.get_visible_facts()
        self.state = state

    @rule(source=st.sampled_from("ab"), pairs=st.sets(st.tuples(names, types), min_size=1))
    def replace_source(self, source, pairs):
        import_facts(self.kb, [Fact(*fact) for fact in pairs], source, allow_shrink=True)
        other_facts = {fact for fact in self.state.facts if fact[2] != source}
        self.record_state(self.state._replace(facts=frozenset(other_facts | {(*fact, source) for fact in pairs})))

    @rule(name=names, raw_type=types)
    def add_name(self, name, raw_type):
        apply_edit(self.kb, "add", [Fact(name, raw_type)])
        self.record_state(self.state._replace(facts=self.state.facts | {(name, raw_type, "manual")}))

    @rule(name=names)
    def remove_name(self, name):
        if any(fact[0] == name for fact in self.state.facts):
            apply_edit(self.kb, "remove", [name])
            remaining = frozenset(fact for fact in self.state.facts if (fact[0], fact[2]) != (name, "manual"))
            self.record_state(self.state._replace(facts=remaining, removed=self.state.removed | {name}))

    @rule(name=names)
    def toggle_block(self, name):
        apply_edit(self.kb, "unblock" if name in self.state.blocked else "block", [name])
        self.record_state(self.state._replace(blocked=self.state.blocked ^ {name}))

    @precondition(lambda self: self.undo_stacks[max(self.states)])
    @rule()
    def undo_last_change(self):
        target = self.undo_stacks[max(self.states)][-1]
        assert apply_edit(self.kb, "roll_back") == target
        self.record_state(self.states[target], self.undo_stacks[target])

    @rule(data=st.data())
    def diff_and_restore_version(self, data):
        version = data.draw(st.sampled_from(sorted(self.states)))
        old = self.states[version]
        assert_links(Linker(self.kb.at(version)), old)
        differences = [(change, tuple(row.values())) for change, kind, row in self.kb.diff(version) if kind == "name"]
        expected = [("added", fact) for fact in self.state.facts - old.facts]
        assert sorted(differences) == sorted(expected + [("removed", fact) for fact in old.facts - self.state.facts])
        apply_edit(self.kb, "roll_back", version)
        self.record_state(old)

    @invariant()
    def check_links_and_counts(self):
        self.linker = self.linker.refreshed()
        assert_links(self.linker, self.state)
        self.kb.verify()
        assert sum(source.names for source in self.kb.sources()) == INITIAL_FACT_COUNT + len(self.state.facts)


TestHistory = HistoryMachine.TestCase
TestHistory.settings = settings(max_examples=12, stateful_step_count=20)
