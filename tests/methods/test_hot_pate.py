"""Hot PATE's step, in a loop of one's own and under `generate`."""

import dataclasses
import functools
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import chacha_key, p_value

import labeldp_jax as ldp
from labeldp_jax.errors import DataError, SettingsError
from labeldp_jax.mechanisms import NO_ANSWER, Answers
from labeldp_jax.methods.hot_pate.step import hot_pate

KEY = jax.random.key(0)
TEACHERS, WORDS = 200, [*"abcde"]
SIZES = {"num_teachers": TEACHERS, "vocabulary": len(WORDS)}
BUDGET = {"epsilon": 8.0, "delta": 1e-5}
PUBLIC = jnp.log(jnp.eye(5)[4])
ALIKE = jnp.log(jnp.tile(jnp.array([0.5, 0.3, 0.2, 0, 0]), (TEACHERS, 1)))
SPLIT = jnp.log(jnp.eye(5)[jnp.arange(TEACHERS) % 4])


@functools.cache
def build(**options):
    return hot_pate(**SIZES | BUDGET | {"attempts": 6} | options)


def scan(method, logits, length, public=None, state=None):
    state = state or method.init(KEY, chacha_key(0))
    return jax.lax.scan(
        lambda s, _: method.ask(s, logits, public), state, length=length
    )


def copying(prefixes):
    """Says the letters of its records and of the response; without records, mostly e."""
    counts = np.array([[text.count(word) for word in WORDS] for text in prefixes])
    weights = counts + np.array([0.1, 0.1, 0.1, 0.1, 1])
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"noise": "laplace", "aggregator": "heterogeneous", "temperature": 0.5},
        {"delta": 0.0, "epsilon": 30.0, "coordinated": False},
        {"max_hits": 2},
    ],
    ids=["gaussian", "laplace", "pure-cold", "target-charging"],
)
def test_a_loop_over_public_names_gives_what_generate_does(options):
    records = ["aab", "abc", "bbd"] * 200
    model = ldp.methods.FunctionModel(copying, WORDS, batch_size=TEACHERS)
    generated = ldp.generate(
        records,
        model=model,
        teachers=TEACHERS,
        max_tokens=12,
        template="{records}",
        seed=0,
        noise_seed=3,
        **BUDGET | options,
    )

    noise_key = ldp.randomness.noise_key(3)
    method = build(attempts=12, **options)
    state, text = method.init(KEY, noise_key), ""
    shards = method.shard(state, records)
    while state.left and len(text) < 12:
        logits = np.log(copying([shard + text for shard in [*shards, ""]]))
        logits = ldp.mechanisms.sharpen(logits, logits[-1], contrast=0.5, min_p=0.1)
        state, answer = method.ask(state, logits[:-1], logits[-1])
        text += WORDS[answer.labels]

    assert generated.texts == [text]
    assert generated.guarantee == state.guarantee()
    assert generated.tokens[-1].left == state.left
    assert any(token.is_private for token in generated.tokens)


def test_eager_jitted_and_scanned_steps_agree_and_stop_at_the_budget():
    method = build()
    last, answers = scan(method, ALIKE, 9, PUBLIC)
    assert answers.from_teachers.tolist() == [True] * 6 + [False] * 3
    assert answers.labels[6:].tolist() == [NO_ANSWER] * 3
    assert (last.taken, last.left) == (6, 0)
    assert last.guarantee() == ldp.Guarantee("record", "add-remove", 8, 1e-5, True)

    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(lambda *a: method.ask(*a), 1))
    parts = zip(jnp.split(ALIKE, [7, 100]), jax.devices(), strict=False)
    chunks = [jax.device_put(chunk, device) for chunk, device in parts]
    for ask, logits in ((method.ask, ALIKE), (jitted, ALIKE), (method.ask, chunks)):
        state = method.init(KEY, chacha_key(0))
        for expected in answers.labels:
            state, answer = ask(state, logits, PUBLIC)
            assert answer.labels == expected


def test_the_tokens_of_like_teachers_follow_their_distribution():
    _, answers = scan(build(attempts=2000, epsilon=500.0), ALIKE, 2000)
    assert p_value(answers.labels, [0.5, 0.3, 0.2]) > 1e-4
    assert p_value(answers.labels, [0.4, 0.4, 0.2]) < 1e-4


@pytest.mark.parametrize(("public", "token"), [(None, NO_ANSWER), (PUBLIC, 4)])
def test_a_failure_is_charged(public, token):
    last, answers = scan(build(aggregator="homogeneous"), SPLIT, 8, public)
    assert answers.labels.tolist() == [token] * 6 + [NO_ANSWER] * 2
    assert not answers.from_teachers.any() and last.left == 0


def test_under_target_charging_only_hits_are_charged():
    method = build(max_hits=2, aggregator="homogeneous")
    for misses in (SPLIT, jnp.tile(PUBLIC, (TEACHERS, 1))):
        state, answers = scan(method, misses, 20, PUBLIC)
        assert answers.labels.tolist() == [4] * 20 and not answers.from_teachers.any()
        assert (state.taken, state.left) == (20, 2)
    _, answers = scan(method, ALIKE, 3, PUBLIC, state)
    assert answers.from_teachers.tolist() == [True, True, False]
    assert answers.labels[2] == NO_ANSWER


def test_every_attempt_of_generate_has_fresh_keys_and_the_public_model_casts_no_vote():
    seen = []

    def aggregate(key, votes):
        jax.debug.callback(lambda *a: seen.append(a), jax.random.key_data(key), votes)
        return Answers(jnp.full(len(votes), NO_ANSWER), jnp.zeros(len(votes), bool))

    charges = ldp.mechanisms.GNMax(sigma=50).charges
    words = [str(number) for number in range(10_000)]
    generated = ldp.generate(
        ["a"] * 9,
        model=ldp.methods.FunctionModel(lambda p: np.ones((len(p), 10_000)), words),
        aggregator=SimpleNamespace(aggregate=aggregate, charges=charges),
        teachers=7,
        texts=2,
        max_tokens=3,
        on_fail="retry",
        max_attempts=18,
        seed=0,
        **BUDGET,
    )
    jax.effects_barrier()
    assert [token.left for token in generated.tokens] == [15, 12, 9, 6, 3, 0]
    assert len({np.asarray(key).tobytes() for key, _ in seen}) == 18
    assert len({int(votes.argmax()) for _, votes in seen}) == 18
    assert {int(votes.sum()) for _, votes in seen} == {7}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_many_draws_are_never_charged_as_one(wrap):
    method = build()
    state = method.init(KEY, chacha_key(0))
    ask = wrap(lambda *arguments: method.ask(*arguments))
    ask(state, ALIKE)
    many_logits = jnp.stack([ALIKE, SPLIT])
    many_states = jax.vmap(lambda key: dataclasses.replace(state, noise_key=key))(
        jax.random.split(chacha_key(1))
    )
    repeats = [
        lambda: jax.vmap(ask, (None, 0))(state, many_logits),
        lambda: jax.jit(jax.vmap(ask, (None, 0)))(state, many_logits),
        lambda: jax.vmap(ask, (0, None))(many_states, ALIKE),
        lambda: jax.lax.map(functools.partial(method.ask, state), many_logits),
    ]
    for repeat in repeats:
        with pytest.raises(SettingsError, match="charged as one"):
            repeat()
    with pytest.raises(SettingsError, match="one run"):
        jax.vmap(method.init, (0, None))(jax.random.split(KEY), chacha_key(0))


def test_a_state_serves_only_the_noise_that_it_paid_for():
    method, quieter = build(), build(attempts=2)
    state = method.init(KEY, chacha_key(0))
    template = quieter.init(KEY, chacha_key(0))
    assert state.noise_key != template.noise_key
    restored = jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(state))
    for unpaid in (state, restored):
        with pytest.raises(SettingsError, match="has not paid"):
            quieter.ask(unpaid, ALIKE)
    with pytest.raises(SettingsError, match="not secret"):
        method.ask(dataclasses.replace(state, noise_key=KEY), ALIKE)
    assert not method.init(KEY, KEY).guarantee().secret_noise


@pytest.mark.parametrize(
    ("logits", "public"),
    [(ALIKE[1:], None), (ALIKE[:, 1:], None), (ALIKE[0], None), (ALIKE, ALIKE[:1])],
)
def test_logits_of_another_shape_are_refused(logits, public):
    method = build()
    with pytest.raises(DataError, match="logits"):
        method.ask(method.init(KEY, KEY), logits, public)


def test_a_user_reaches_one_teacher():
    records = [str(number) for number in range(4000)]
    method = build(protect="user")
    shards = method.shard(
        method.init(KEY, chacha_key(0)), records, np.arange(4000) // 8
    )
    assert sorted(" ".join(shards).split()) == sorted(records)
    assert sum(len({int(r) // 8 for r in shard.split()}) for shard in shards) == 500
    assert method.init(KEY, KEY).guarantee().protects == "user"
    with pytest.raises(SettingsError, match="users"):
        method.shard(method.init(KEY, chacha_key(0)), records)
