import json
import zlib
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import chacha_key, p_value
from scipy import special, stats

import labeldp_jax as ldp
from labeldp_jax.cli import main
from labeldp_jax.data import records as reading
from labeldp_jax.methods.hot_pate import design
from labeldp_jax.methods.hot_pate.language_models import Prompt
from labeldp_jax.storage import hub

REFERENCE = Path(__file__).parents[1] / "reference"
WORDS = [*"abcdefgh", "S", "."]
RECORDS = ["abcd"] * 3000 + ["S"]
LEANING = {"a": 0.6, "b": 0.4}
PLAIN = {"contrast": 0, "min_p": 0, "top_p": 1}


def copying(prefixes):
    """Says any letter of its records; a teacher with the secret says only that."""
    owns = [prefix.split("|")[1] for prefix in prefixes]
    return [
        {"S": 1.0} if "S" in own else dict.fromkeys(set(own) - {"\n"} or "h", 0.25)
        for own in owns
    ]


def generate(records=RECORDS, function=copying, **options):
    usual = {
        "teachers": 300,
        "max_tokens": 40,
        "epsilon": 4.0,
        "delta": 1e-5,
        "template": "|{records}|",
        "seed": 0,
        "aggregator": "homogeneous",
    }
    model = ldp.methods.FunctionModel(function, WORDS, end=".", batch_size=128)
    return ldp.generate(records, model=model, **usual | options)


def test_hot_keeps_the_shared_diversity_cold_fails_and_the_secret_stays():
    hot, cold = generate(), generate(coordinated=False)
    assert hot.guarantee == ldp.Guarantee("record", "add-remove", 4, 1e-5, True)
    # 1.0812 is the noise for sensitivity 1 at (4, 1e-5): Balle and Wang's curve.
    assert hot.chosen["sigma"] == pytest.approx(1.0812 * (2 * 40) ** 0.5, rel=1e-4)
    assert set(hot.texts[0]) == set("abcd") and cold.texts == ["h" * 40]
    assert [token.left for token in cold.tokens] == [
        *range(39, -1, -1)
    ]  # Failures are charged.


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({"on_fail": "retry", "max_attempts": 10}, ["hhhh"]),
        ({"on_fail": "stop", "texts": 2}, []),
        ({"texts": 3, "max_tokens": 4, "max_attempts": 6}, ["hhhh", "hh"]),
    ],
)
def test_it_stops_when_the_attempts_are_spent(options, texts):
    assert generate(coordinated=False, **options).texts == texts


def test_under_target_charging_agreement_looks_like_failure_and_hits_end_the_run():
    options = {"max_hits": 2, "epsilon": 8.0, "max_tokens": 100}
    agreeing, failing = (
        generate(["h"] * 3000, **options),
        generate(coordinated=False, **options),
    )
    assert agreeing == failing and agreeing.texts == ["h" * 100]
    overruled = generate(**options)
    assert [(token.is_private, token.left) for token in overruled.tokens] == [
        (True, 1),
        (True, 0),
    ]
    with pytest.raises(ValueError, match="pass unseen"):
        generate(on_fail="retry", **options)


def test_without_a_delta_it_is_pure_and_minorities_need_the_other_aggregator():
    def split(prefixes):
        return np.eye(10)[
            [len(prefix) % 3 if len(prefix) > 9 else 7 for prefix in prefixes]
        ]

    found = generate(
        ["x" * (7 + i % 5) for i in range(3000)],
        lambda p: split([t.rpartition("|")[0] for t in p]),
        delta=0,
        epsilon=40.0,
        max_tokens=30,
        aggregator="heterogeneous",
        noise_seed=0,
    )
    assert (
        found.chosen["epsilon"] == pytest.approx(40 / 30) and found.guarantee.delta == 0
    )
    assert set(found.texts[0]) >= set("abc")


def test_too_few_teachers_are_refused_before_any_work_with_the_number_needed():
    with pytest.raises(ValueError, match=r"at least (\d+)") as caught:
        generate(function=None, teachers=50)
    needed = int(caught.value.args[0].split("at least ")[1].split(".")[0])
    assert generate(teachers=needed, noise_seed=0).summary()["private_tokens"] > 30


def test_records_go_to_teachers_one_by_one_and_a_user_to_one():
    texts = [str(i) for i in range(4000)]

    def shard(num_teachers, users=None):
        sizes = {"num_teachers": num_teachers, "vocabulary": 2, "attempts": 1}
        protect = "record" if users is None else "user"
        method = ldp.methods.hot_pate(**sizes, epsilon=8, protect=protect)
        return method.shard(method.init(jax.random.key(0), chacha_key(0)), texts, users)

    shares = shard(1000)
    sizes = np.array([len(share.split()) for share in shares])
    assert sizes.sum() == 4000 and sizes.var() == pytest.approx(
        4, rel=0.15
    )  # Not dealt evenly.
    places = [place % 4 for place, share in enumerate(shares) for _ in share.split()]
    assert p_value(places, [1] * 4) > 1e-3
    shares = shard(100, np.arange(4000) // 8)
    assert (
        sum(len({int(text) // 8 for text in share.split()}) for share in shares) == 500
    )


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "café, noir\r\n\r\nthé\r\n".encode("utf-16"), {}),
        (
            "a.jsonl",
            '\ufeff{"Text": "café, noir", "u": 1}\n\n{"text": "thé", "u": "1"}'.encode(),
            {"user": "u"},
        ),
        (
            "a.csv",
            "u;note\n1;café, noir\n2;\n1;thé\n".encode(),
            {"column": "note", "user": "u"},
        ),
    ],
    ids=["lines", "json", "table"],
)
def test_records_are_read(tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    texts, users = reading.read(tmp_path / name, **options)
    assert texts == ["café, noir", "thé"] and (users is None or len(set(users)) == 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"caf\xe9"),
        ("a.csv", b"text\ncaf\xe9"),
        ("a.csv", b'text\n"a\nb\nc\n'),
    ],
)
def test_one_record_cannot_change_how_the_others_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ldp.errors.DataError, match=r"UTF-8|swallow"):
        reading.read(tmp_path / name)


def next_logits(model, case):
    """Runs the case's prompts as teachers, through its response and then back to the start."""
    teachers = model.teachers(
        Prompt(case["before"], case["after"], 12, 4), case["records"]
    )
    teachers([5, 6, 7])
    return np.array(
        [
            np.concatenate(teachers(case["response"][:n]))
            for n in range(len(case["response"]) + 1)
        ]
    )


@pytest.mark.parametrize("name", ["tiny", "real"])
def test_logits_match_transformers(name):
    case = json.loads((REFERENCE / "llama.json").read_text())[name]
    folder = REFERENCE / "tiny-llama"
    if name == "real":
        try:
            folder = hub.folder(case["model"], ["*.safetensors"], may_download=False)
        except FileNotFoundError:
            pytest.skip(f"{case['model']} has not been downloaded")
        if not (folder / "model.safetensors").exists():
            pytest.skip(f"the weights of {case['model']} have not been downloaded")
    model = ldp.methods.LlamaModel(folder)
    np.testing.assert_allclose(
        next_logits(model, case)[..., case["tokens"]], case["logits"], atol=1e-3
    )
    assert model.framed("Hello", chat=True) == case["framed"]


def test_a_long_record_is_cut_and_leaves_other_teachers_bit_identical():
    case, model = (
        json.loads((REFERENCE / "llama.json").read_text())["tiny"],
        ldp.methods.LlamaModel(REFERENCE / "tiny-llama"),
    )
    before, after = (
        next_logits(model, case),
        next_logits(model, case | {"records": ["a b " * 999, *case["records"][1:]]}),
    )
    assert before[:, 1:].tobytes() == after[:, 1:].tobytes() and not np.allclose(
        before[:, 0], after[:, 0]
    )


def test_the_command_streams_and_prints_texts_with_their_guarantee(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("a b c\n" * 50)
    line = f"generate --records {tmp_path}/a.txt --teachers 40 --max-tokens 3"
    line += " --epsilon 20 --delta 1e-5 --json --model"
    assert main([*line.split(), str(REFERENCE / "tiny-llama")]) == 0
    out, err = capsys.readouterr()
    assert (
        len(json.loads(out)["texts"]) == 1
        and json.loads(out)["guarantee"]["epsilon"] == 20
    )
    assert "2 attempts left" in err
    assert main([*line.split(), str(tmp_path)]) == 2


def test_laplace_noise_at_a_delta_spends_all_of_the_budget_and_no_more():
    chosen = design.choose(
        epsilon=4.0,
        delta=1e-5,
        teachers=1000,
        vocabulary=10,
        attempts=40,
        aggregator="homogeneous",
        noise="laplace",
        threshold=None,
        max_hits=None,
    )
    # The exact loss of 80 counts that each move by one under integer Laplace noise.
    half, heads = chosen.aggregator.epsilon / 2, np.arange(81)
    chances = stats.binom.pmf(heads, 80, special.expit(half))

    def delta(epsilon):
        return chances @ -np.expm1(epsilon - half * (2 * heads - 80)).clip(max=0)

    assert delta(4.0) <= 1e-5 < delta(3.95)


def own_aggregator(sigma, shift=0):
    """GNMax as an object that is neither a dataclass nor hashable."""
    rule = ldp.mechanisms.GNMax(sigma=sigma)

    def aggregate(key, votes):
        answers = rule.aggregate(key, votes)
        return answers._replace(labels=answers.labels + shift)

    return SimpleNamespace(sigma=sigma, aggregate=aggregate, charges=rule.charges)


def test_an_aggregator_of_ones_own_is_priced_by_its_charges():
    # Eight attempts at (4, 1e-5) need a sigma of 1.0812 * sqrt(2 * 8) = 4.325.
    result = generate(aggregator=own_aggregator(4.33), max_tokens=8)
    assert len(result.texts[0]) == 8 and set(result.texts[0]) <= set("abcd")
    assert result.guarantee == ldp.Guarantee("record", "add-remove", 4, 1e-5, True)
    assert result.chosen == {
        "aggregator": "SimpleNamespace",
        "sigma": 4.33,
        "max_attempts": 8,
    }
    with pytest.raises(ldp.errors.BudgetExceededError):
        generate(function=pytest.fail, aggregator=own_aggregator(4.32), max_tokens=8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_hits": 2}, "target charging"),
        ({"threshold": 9}, "leave out"),
        ({"aggregator": ldp.mechanisms.LNMax(scale=99, num_teachers=9)}, "9 teachers"),
        (
            {
                "aggregator": ldp.mechanisms.InteractiveGNMax(
                    threshold=1, sigma1=99, sigma2=99
                )
            },
            "student",
        ),
        ({"aggregator": own_aggregator(50, shift=99)}, "one of 10 tokens"),
    ],
)
def test_an_aggregator_that_does_not_fit_is_refused(options, cause):
    with pytest.raises(ldp.errors.SettingsError, match=cause):
        generate(**{"aggregator": own_aggregator(50)} | options)


def leaning(prefixes):
    """Without records it says a; with any it still prefers a, but b has gained."""
    return [{"a": 0.999, "b": 0.001} if p[:2] == "||" else LEANING for p in prefixes]


@pytest.mark.parametrize(
    ("options", "letters"),
    [
        ({}, "ab"),
        ({"min_p": 0.7}, "a"),
        ({"top_p": 0.5}, "a"),
        ({"contrast": 1, "min_p": 0.1}, "b"),
    ],
)
def test_each_teacher_sharpens_before_it_votes(options, letters):
    found = generate(function=leaning, noise_seed=0, **PLAIN | options)
    assert set(found.texts[0]) == set(letters)
    assert found.guarantee.epsilon == 4
    assert found.chosen["sigma"] == pytest.approx(1.0812 * (2 * 40) ** 0.5, rel=1e-4)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 0.0])
def test_one_record_moves_at_most_one_vote_whatever_it_does_to_its_teacher(
    odd, monkeypatch
):
    def function(prefixes):
        seeds = [zlib.crc32(prefix.encode()) for prefix in prefixes]
        rows = np.array([np.random.default_rng(s).dirichlet([1] * 10) for s in seeds])
        rows[["S" in prefix for prefix in prefixes], 1:] = odd
        return rows

    def counts(records):
        seen = []

        def aggregate(_, key, votes):
            jax.debug.callback(seen.append, votes)
            failures = np.full(len(votes), ldp.mechanisms.NO_ANSWER)
            return ldp.mechanisms.Answers(failures, failures >= 0)

        monkeypatch.setattr(ldp.mechanisms.Homogeneous, "aggregate", aggregate)
        options = {"contrast": 2, "min_p": 0.2, "top_p": 0.9, "noise_seed": 0}
        options |= {"teachers": 8, "texts": 6, "max_tokens": 6, "epsilon": 1200}
        texts = generate(records, function, **options).texts
        return texts, np.concatenate(seen)

    others = [str(number) for number in range(30)]
    texts, before = counts([*others, "x"])
    same, after = counts([*others, "S"])
    assert texts == same and (after.sum(1) == 8).all()
    assert np.abs(after - before).sum(1).max() == 2


def test_a_teacher_that_says_what_the_sharpened_public_model_does_is_no_hit():
    def same(prefixes):
        return [LEANING for _ in prefixes]

    found = generate(function=same, max_hits=2, epsilon=8.0, min_p=0.7, contrast=1)
    assert found.texts == ["a" * 40] and found.tokens[-1].left == 2


def test_a_plurality_needs_no_majority_and_has_the_same_noise():
    def thirds(prefixes):
        owns = [prefix.split("|")[1] for prefix in prefixes]
        return [{own[:1] or "h": 1.0} for own in owns]

    records = [*"aaaabbcccd"] * 300
    majority, plurality = (
        generate(records, thirds, max_tokens=4, noise_seed=0, aggregator=name)
        for name in ("homogeneous", "plurality")
    )
    assert (majority.texts, plurality.texts) == (["hhhh"], ["aaaa"])
    assert majority.chosen["sigma"] == plurality.chosen["sigma"]


@pytest.mark.parametrize("flag", ["--contrast", "--min-p", "--top-p"])
def test_bad_sharpening_is_refused_before_the_records_are_read(flag, capsys):
    line = (
        "generate --records none --model none --teachers 9 --max-tokens 1 --epsilon 1"
    )
    assert main([*line.split(), flag, "nan"]) == 2
    assert flag[2:].replace("-", "_") in capsys.readouterr().err.replace("-", "_")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_no_record_shows_itself_by_a_warning_or_an_error():
    def overflows(prefixes):
        return np.array([[1e60 if "secret" in text else 1, 1] for text in prefixes])

    model = ldp.methods.FunctionModel(overflows, vocabulary=["a", "b"])
    records = ["plain", "secret", "a lone \ud800"]
    options = {"teachers": 32, "max_tokens": 1, "epsilon": 8, "delta": 1e-5}
    assert ldp.generate(records, model=model, **options).texts[0] in ("a", "b")
