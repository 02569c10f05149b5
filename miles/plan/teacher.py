"""Finds and checks the model that a run distils from."""

from collections.abc import Iterator
from contextlib import contextmanager

from miles.config.training import AlgorithmConfig
from miles.data import Tokenizer, load_tokenizer
from miles.errors import ConfigError
from miles.models import ModelSpec, fetch_model, find_model
from miles.models.folder import with_checked_weights


def find_teacher(config: AlgorithmConfig, student: ModelSpec, tokenizer: Tokenizer) -> tuple[ModelSpec, str | None]:
    """The model and its commit. The teacher scores the student's ids, so each must mean the same to it."""
    with about_the_teacher():
        teacher, revision = find_model(config.teacher or "", config.teacher_revision)
        ids = load_tokenizer(teacher.folder).get_vocab()
    fix = "Use a teacher with the same vocabulary as model.path."
    if differing := sorted((i, token) for token, i in tokenizer.get_vocab().items() if ids.get(token) != i):
        number, token = differing[0]
        raise ConfigError(
            f"algorithm.teacher={config.teacher} has other ids for {len(differing)} of the model's tokens, such as "
            f"{token!r} ({ids.get(token, 'none')} instead of {number}). {fix}"
        )
    if teacher.vocab_size < student.vocab_size:
        raise ConfigError(
            f"algorithm.teacher={config.teacher} scores {teacher.vocab_size} ids, and the model can sample "
            f"{student.vocab_size}. {fix}"
        )
    return teacher, revision


def fetch_teacher(config: AlgorithmConfig, teacher: ModelSpec) -> None:
    with about_the_teacher():
        fetch_model(config.teacher or "", config.teacher_revision)
        with_checked_weights(teacher)


@contextmanager
def about_the_teacher() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(*(each.replace("model.path", "algorithm.teacher") for each in error.problems)) from None
