"""Private text generation: `generate` writes synthetic texts from sensitive records."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pyarrow as pa

from labeldp_jax import accounting, errors, mechanisms, randomness
from labeldp_jax.accounting.composition import gaussian_mu
from labeldp_jax.accounting.events import Charges
from labeldp_jax.accounting.guarantee import Unit
from labeldp_jax.app.progress import ConsoleProgress
from labeldp_jax.app.run import private_run
from labeldp_jax.app.run.budget import PlannedGuarantee
from labeldp_jax.app.run.folders import PathLike
from labeldp_jax.app.run.history import History
from labeldp_jax.app.run.ledger_file import LedgerFile
from labeldp_jax.base import Json
from labeldp_jax.data import records as reading
from labeldp_jax.data.tables import files
from labeldp_jax.mechanisms import sharpening
from labeldp_jax.methods.hot_pate import design
from labeldp_jax.methods.hot_pate.decoding import Decoder, Token
from labeldp_jax.methods.hot_pate.language_models import LanguageModel, Prompt
from labeldp_jax.methods.hot_pate.step import HotPateMethod
from labeldp_jax.pretrained.llama_model import LlamaModel
from labeldp_jax.refusals import Allowed
from labeldp_jax.runtime import hosts

TEMPLATE = "Here are some examples:\n{records}\nWrite a typical one, and nothing else."
_sharpen = jax.jit(mechanisms.sharpen, static_argnames=("contrast", "min_p", "top_p"))


class Generation(NamedTuple):
    """What `generate` returns. All of it may be shared under `guarantee`.

    Attributes:
      tokens: Each released token, with where it came from.
      chosen: The aggregator, its noise and threshold, and the attempts or hits paid for.
    """

    texts: list[str]
    guarantee: accounting.Guarantee
    tokens: list[Token]
    chosen: Json

    def summary(self) -> Json:
        """Returns the texts, the guarantee and the counts of tokens as JSON."""
        return {
            "texts": self.texts,
            "guarantee": dataclasses.asdict(self.guarantee),
            "tokens": len(self.tokens),
            "private_tokens": sum(token.is_private for token in self.tokens),
            "chosen": self.chosen,
        }


def frame(
    model: LanguageModel, template: str, *, chat: bool = True, start: str = ""
) -> tuple[str, str]:
    """Returns the text before and after the records."""
    if template.count("{records}") != 1:
        raise errors.SettingsError(
            "The template must hold {records} once, where a teacher's records go."
        )
    framed = model.framed(template, chat=chat)
    if framed.count("{records}") != 1:
        raise errors.SettingsError(
            "The model's chat template drops or repeats the message. Use --no-chat."
        )
    before, _, after = framed.partition("{records}")
    return before, after + start


def _planned(
    charges: Charges, budget: accounting.Budget, *, is_per_user: bool
) -> PlannedGuarantee:
    """Returns the guarantee of the whole budget, and raises unless `charges` fit in it."""
    ledger = accounting.Ledger(
        "user" if is_per_user else "record", "add-remove", budget
    )
    spent = ledger.add_all(charges, secret_noise=True).guarantee()
    is_gaussian = all(isinstance(e, accounting.GaussianEvent) for e, _ in charges)
    return PlannedGuarantee(
        dataclasses.replace(spent, epsilon=budget.epsilon),
        gaussian_mu(charges) if is_gaussian else None,
    )


def generate(
    records: object,
    *,
    model: str | os.PathLike[str] | LanguageModel,
    teachers: int,
    max_tokens: int,
    epsilon: float,
    delta: float = 0.0,
    texts: int = 1,
    template: str = TEMPLATE,
    start: str = "",
    chat: bool = True,
    column: str | None = None,
    user: str | None = None,
    encoding: str | None = None,
    record_tokens: int = 48,
    temperature: float = 1.0,
    contrast: float = 0.5,
    min_p: float = 0.1,
    top_p: float = 1.0,
    coordinated: bool = True,
    aggregator: str | mechanisms.Aggregator = "plurality",
    noise: str | None = None,
    threshold: float | None = None,
    on_fail: str = "public",
    max_attempts: int | None = None,
    max_hits: int | None = None,
    ledger: PathLike | None = None,
    budget: float | accounting.Budget | None = None,
    composition: str | None = None,
    allow: Sequence[str] = (),
    seed: int | None = None,
    noise_seed: int | None = None,
    on_token: Callable[[Token], None] | None = None,
    progress: bool = False,
) -> Generation:
    """Writes synthetic texts by Hot PATE. Every call spends the whole budget.

    Args:
      records: Texts; a file of lines or JSON Lines; or a table or its file.
      model: A Llama model's Hugging Face name or folder, or a `FunctionModel`.
      teachers: How many prompts the records are spread over. Have more records than that.
      max_tokens: The most tokens in one text.
      epsilon: What all the texts together spend, with `delta`.
      texts: How many to write.
      template: The public prompt, with {records} where a teacher's records go.
      start: Public text that each response begins with. It is not part of the result.
      chat: Whether to use the model's chat template, if it has one.
      column: Where a table or JSON Lines has the texts; by default "text".
      user: The column of each record's user. All of one user's records are then protected.
      encoding: The encoding of a text file, if it is not UTF-8 and has no byte order mark.
      record_tokens: A teacher's records are cut to so many tokens.
      temperature: The temperature of each teacher's sampling, after the next three have acted.
      contrast: The weight w in a teacher's logits z + w (z - z_public). It favours what the
        teacher's records made likelier. 0 turns it off.
      min_p: A teacher drops tokens less than so many times as likely as its likeliest.
        0 turns it off.
      top_p: A teacher keeps its likeliest tokens up to this much mass. 1 turns it off.
      coordinated: False makes the teachers vote independently, as in ordinary PATE.
      aggregator: "plurality" releases the noisy winner if it stands clear of the noise,
        "homogeneous" only if it also has a majority, and "heterogeneous" draws among the
        clear tokens by their votes. Or a `mechanisms.Aggregator`, whose own charges for
        all the attempts must fit in `epsilon` and `delta`.
      noise: "gaussian" (the default with a delta) or "laplace".
      threshold: In votes. By default it follows from the noise.
      on_fail: Take the "public" model's token; "retry" twice before that; or "stop".
      max_attempts: By default one for each token, or two with retries.
      max_hits: Use target charging: pay only for so many tokens that overrule the
        public model.
      ledger: A file that adds up all releases, with `budget` and `composition`, as in `fit`.
      allow: The names of refusals to overrule; see `fit`.
      seed: Fixes the sampling, but not the noise.
      noise_seed: Fixes the noise, for research. The guarantee is then not secret.
      on_token: Gets each `Token` as it is released.
      progress: Whether to report on standard error.
    """
    allowed = Allowed.of(allow)
    hosts.check_alone("generate", allowed)
    for name, value in {
        "teachers": teachers,
        "max_tokens": max_tokens,
        "texts": texts,
        "record_tokens": record_tokens,
    }.items():
        errors.integer(name, value, 1, 10**6)
    if on_fail not in ("public", "retry", "stop"):
        raise errors.SettingsError(
            f"on_fail must be public, retry or stop, got {on_fail!r}."
        )
    if max_hits is not None and (on_fail != "public" or max_attempts is not None):
        raise errors.SettingsError(
            "Under target charging a failure must pass unseen; leave out on_fail and max_attempts."
        )
    sharpness = {"contrast": contrast, "min_p": min_p, "top_p": top_p}
    sharpening.check(**sharpness)
    if max_attempts is None:
        max_attempts = texts * max_tokens * (2 if on_fail == "retry" else 1)
    temperature = errors.positive("temperature", temperature)
    console = ConsoleProgress(progress)
    seed = secrets.randbits(32) if seed is None else seed
    key = jax.random.key(errors.integer("seed", seed, 0, 2**32 - 1))
    sensitive = reading.read(
        records, column=column, user=user, encoding=encoding, allowed=allowed
    )
    noise_key = randomness.noise_key(noise_seed)
    language = LlamaModel(model) if isinstance(model, str | os.PathLike) else model
    before, after = frame(language, template, chat=chat, start=start)
    prompt = Prompt(before, after, record_tokens, max_tokens)
    max_attempts = errors.integer("max_attempts", max_attempts, 1)
    if max_hits is not None:
        max_hits = errors.integer("max_hits", max_hits, 1)
    plan = design.choose(
        epsilon=epsilon,
        delta=delta,
        teachers=teachers,
        vocabulary=language.size,
        attempts=max_attempts,
        aggregator=aggregator,
        noise=noise,
        threshold=threshold,
        max_hits=max_hits,
    )
    planned = _planned(
        plan.charges, accounting.Budget(epsilon, delta), is_per_user=user is not None
    )
    table = pa.table({"text": pa.array(sensitive.texts, pa.large_string())})
    run = private_run.PrivateRun(
        command="generate",
        planned=planned,
        noise_key=noise_key,
        ledger_file=LedgerFile.at(ledger, budget, composition, allowed),
        history=History.of(table, np.zeros(len(table), int), None, looks_back=progress),
        details={"group": user and files.key(user), "mu": planned.mu},
        progress=console,
    )
    run.check()

    fields = mechanisms.describe_aggregator(plan.aggregator)
    kind = fields.pop("name")
    if isinstance(aggregator, str):
        kind = aggregator
        console.say(f"a token needs about {fields['threshold']:.0f} votes")
    console.say(f"{teachers} teachers are reading; empty records, if any, are left out")
    # The number of records is private here, and the teachers are a floor under it.
    if delta * teachers >= 1:
        concern = (
            f"delta {delta:g} is at least one over the number of teachers, which allows some "
            f"{run.guarantee.protects}s to be published outright. Use a much smaller one."
        )
        private_run.warn([concern])
    protect: Unit = "record" if sensitive.users is None else "user"
    method = HotPateMethod(plan, protect, coordinated, temperature)
    state = method.begin(key, randomness.named_key(noise_key, "counts"))
    shards = method.shard(state, sensitive.texts, sensitive.users)
    ensemble = language.teachers(prompt, [*shards, ""])
    run.pay()
    console.say(f"the first token spends all of: {run.guarantee}")
    decoder = Decoder(
        language,
        ensemble,
        method,
        on_fail,
        functools.partial(_sharpen, **sharpness),
    )
    tokens = []
    for token in decoder.run(state, texts, max_tokens):
        tokens.append(token)
        if on_token is not None:
            on_token(token)
    last_texts = {token.text_number: token.text for token in tokens}
    limit = "max_attempts" if max_hits is None else "max_hits"
    settings = {"aggregator": kind, **fields, limit: plan.paid_for}
    return Generation([*last_texts.values()], run.guarantee, tokens, settings)
