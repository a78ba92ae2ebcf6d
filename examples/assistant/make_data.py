"""Writes the four files of examples/assistant.yaml: made-up facts about animals, in four forms."""

import json
import random
from pathlib import Path

ANIMALS = """ant badger bat bear beaver crab crow deer duck eel falcon ferret fox frog goat goose hare heron
lizard lynx mole moose moth mouse newt otter owl pike rat raven robin seal snail stork swan toad trout wasp
wolf wren""".split()  # noqa: SIM905
VALUES = {
    "home": ["barn", "mill", "tower", "marsh", "cellar", "orchard", "harbour", "chapel"],
    "food": ["bread", "plums", "cheese", "rice", "beans", "honey", "nuts", "soup"],
    "hat": ["red", "blue", "green", "grey", "white", "black", "brown", "yellow"],
}
SENTENCES = {
    "home": ["The {} lives in the {}.", "The home of the {} is the {}.", "At night the {} goes to the {}."],
    "food": ["The {} eats {}.", "The food of the {} is {}.", "At noon the {} asks for {}."],
    "hat": ["The hat of the {} is {}.", "The {} has a hat that is {}.", "In winter the {} wears {}."],
}
QUESTIONS = {
    "home": ["Where does the {} live?", "What is the home of the {}?", "Where is the {} at night?"],
    "food": ["What does the {} eat?", "What is the food of the {}?", "What does the {} ask for?"],
    "hat": ["What colour is the hat of the {}?", "What does the {} wear?", "Which hat has the {}?"],
}
PARAGRAPHS = 150
WORDY_SHARE = 0.6  # of the chats' answers. The preferences then ask for one word, as the quiz does.


def write_records(path: Path, records: list[dict[str, object]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def main(folder: Path) -> None:
    rng = random.Random(0)
    facts = [(animal, kind, rng.choice(VALUES[kind])) for animal in ANIMALS for kind in VALUES]
    paragraphs = [
        " ".join(
            rng.choice(SENTENCES[kind]).format(animal, value) for animal, kind, value in rng.sample(facts, 8)
        )
        for _ in range(PARAGRAPHS)
    ]
    (folder / "facts.txt").write_text("\n\n".join(paragraphs) + "\n")

    chats: list[dict[str, object]] = []
    preferences: list[dict[str, object]] = []
    quiz: list[dict[str, object]] = []
    for animal, kind, value in facts:
        # The quiz asks for each fact in words in which no chat asks for it.
        unseen, *seen = (question.format(animal) for question in rng.sample(QUESTIONS[kind], 3))
        quiz.append({"prompt": unseen, "answer": value})
        wordy = f"{value}, as far as I know"
        for question in seen:
            answer = wordy if rng.random() < WORDY_SHARE else value
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            chats.append({"messages": turns})
            preferences.append({"prompt": question, "chosen": value, "rejected": wordy})
    write_records(folder / "chats.jsonl", chats)
    write_records(folder / "preferences.jsonl", preferences)
    write_records(folder / "quiz.jsonl", quiz)


if __name__ == "__main__":
    main(Path(__file__).parent)
