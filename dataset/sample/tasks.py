"""Every question about the world, and which of them are held out. The wordings are model-written."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product

from pocketmind.dataset.sample import world

EN, ZH = 0, 1  # positions in a Word


@dataclass(frozen=True)
class Exercise:
    task: str
    language: int
    prompt: str
    answer: str
    statement: str  # the same knowledge as plain text, for pretraining


# For each language, the ways to ask. Here and below, no wording contains another.
_ASK_CAPITAL = (
    "What is the capital of {}?|Which city is the capital of {}?|Name the capital of {}.|"
    "Tell me the capital city of {}.|What's {}'s capital?",
    "{}的首都是哪里？|{}的首都在哪儿？|哪座城市是{}的首都？|告诉我{}的首都。|{}首都叫什么？",
)
# A table, then for each language its answer and the ways to ask.
_FACTS = (
    (
        world.CAPITALS,
        ("The capital of {0} is {1}.", _ASK_CAPITAL[EN]),
        ("{0}的首都是{1}。", _ASK_CAPITAL[ZH]),
    ),
    (
        world.CONTINENTS,
        (
            "{0} is in {1}.",
            "Where is {}?|Which continent is {} in?|On what continent is {}?|Name the continent of {}.",
        ),
        ("{0}在{1}。", "{}在哪里？|{}在哪个洲？|{}属于哪个大洲？|哪个洲有{}？"),
    ),
    (
        world.DAY_AFTER,
        (
            "{1} comes after {0}.",
            "What day comes after {}?|Which day is after {}?|Name the day after {}.",
        ),
        ("{0}之后是{1}。", "{}之后是星期几？|{}的后一天是哪天？|{}之后是哪天？"),
    ),
)
# For each language: the words for larger and smaller, the answer, a statement, and the ways to ask.
_COMPARISONS = (
    (
        ("bigger", "smaller"),
        "The {winner} is {word}.",
        "The {winner} is {word} than the {loser}.",
        "Which is {word}, the {0} or the {1}?|Is the {0} or the {1} {word}?",
    ),
    (
        ("更大", "更小"),
        "{winner}{word}。",
        "{winner}比{loser}{word}。",
        "{0}和{1}，哪个{word}？|{0}和{1}谁{word}？",
    ),
)
# For each language of the phrase: the ways to ask for the other.
_TRANSLATIONS = (
    "Translate into Chinese: {}|How do you say {} in Chinese?|翻译成中文：{}",
    "翻译成英文：{}|{}用英语怎么说？|Translate into English: {}",
)

Split = tuple[list[Exercise], list[Exercise]]  # to train on, and held out


def facts(draw: random.Random, held_out: int) -> Split:
    """Held out: one wording of a fact. That fact is trained in other words, that wording on other facts."""
    groups = [
        [
            Exercise("facts", language, wording.format(subject[language]), answer, answer)
            for wording in wordings.split("|")
        ]
        for table, *templates in _FACTS
        for language, (template, wordings) in enumerate(templates)
        for subject, value in table.items()
        for answer in [template.format(subject[language], value[language])]
    ]
    tests = [draw.choice(group) for group in draw.sample(groups, held_out)]
    return [question for group in groups for question in group if question not in tests], tests


def comparisons(draw: random.Random, held_out: int) -> Split:
    """Held out: a pair of animals. The two never meet in a sentence, so their order must be inferred."""
    pairs = [(a, b) for a, b in combinations(world.SIZES, 2) if world.SIZES[a] < world.SIZES[b]]
    # With another animal between them, the order follows from the pairs that are trained.
    hidden = draw.sample([(a, b) for a, b in pairs if world.SIZES[b] - world.SIZES[a] > 1], held_out)
    return (
        [question for pair in pairs if pair not in hidden for question in _compare(*pair)],
        [draw.choice(list(_compare(*pair))) for pair in hidden],
    )


def _compare(small: world.Word, large: world.Word) -> Iterator[Exercise]:
    for language, ((larger, smaller), answer, statement, wordings) in enumerate(_COMPARISONS):
        a, b = small[language], large[language]
        for word, winner, loser in ((larger, b, a), (smaller, a, b)):
            texts = [text.format(word=word, winner=winner, loser=loser) for text in (answer, statement)]
            for wording, order in product(wordings.split("|"), ((a, b), (b, a))):
                yield Exercise("comparison", language, wording.format(*order, word=word), *texts)


def translations(draw: random.Random, held_out: int) -> Split:
    """Held out: a whole phrase, in both languages. It must be put together from its words."""
    phrases = [
        world.Word(f"{number.en} {colour.en} {thing.en}", f"{number.zh}{measure}{colour.zh}的{thing.zh}")
        for number, colour, (thing, measure) in product(
            world.NUMBERS, world.COLOURS, world.MEASURE_WORDS.items()
        )
    ]
    hidden = draw.sample(phrases, held_out)
    return (
        [question for phrase in phrases if phrase not in hidden for question in _translate(phrase)],
        [draw.choice(list(_translate(phrase))) for phrase in hidden],
    )


def _translate(phrase: world.Word) -> Iterator[Exercise]:
    statements = (f"In Chinese, {phrase.en} is {phrase.zh}。", f"{phrase.zh}的英文是 {phrase.en}.")
    for source, wordings in enumerate(_TRANSLATIONS):
        for wording in wordings.split("|"):
            language = EN if wording.isascii() else ZH
            yield Exercise(
                "translation",
                language,
                wording.format(phrase[source]),
                phrase[1 - source],
                statements[source],
            )


def small_talk() -> list[Exercise]:
    return [
        Exercise("small talk", EN if answer.isascii() else ZH, prompt, answer, f"{prompt}\n{answer}")
        for answer, prompts in world.SMALL_TALK.items()
        for prompt in prompts.split("|")
    ]


def unknown() -> list[Exercise]:
    """Questions that the model cannot answer, so that it learns to say so."""
    questions = []
    for language, answer in enumerate(world.UNKNOWN):
        about_capitals = product(_ASK_CAPITAL[language].split("|"), world.OTHER_COUNTRIES)
        about_topics = product(world.OTHER_REQUESTS[language].split("|"), world.OTHER_TOPICS)
        for wording, subject in (*about_capitals, *about_topics):
            questions.append(Exercise("unknown", language, wording.format(subject[language]), answer, answer))
    return questions
