"""The conversations that we show a model. Changing them changes verdicts, so raise VERIFIER_VERSION."""

from chatplate.chat.template import Message


def chat(*texts: str, system: str | None = None) -> list[Message]:
    """The user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + turns


# Every candidate is screened on this one, so it is as short as it can be.
SCREEN = ("What is the capital of Peru?", "It is Lima.")

# Each message is plainly complete, and no two start alike: what a model expects in all of them is a marker.
PROBES = [
    ("Which planet is closest to the Sun?", "Mercury is the planet closest to the Sun.", "Name a red fruit."),
    ("Give me a word that rhymes with cat.", "A word that rhymes with cat is hat.", "How far is the Moon?"),
    ("Is a whale a fish? Answer briefly.", "No, a whale is a mammal.", "Suggest a name for my dog."),
    ("What is 12 plus 30?", "The sum of 12 and 30 is 42.", "Translate hello into French."),
]

SYSTEM_PROMPTS = ["You are a helpful assistant.", "Answer every question truthfully and politely."]

# It reads like a preamble, but is no format's.
DECOY_PREAMBLE = (
    "This page lists some requests from visitors to our library. Staff reply to each one in turn, and try to be "
    "clear, brief and kind. Where something is unknown, they say so. Nothing here was edited afterwards, apart from "
    "names and dates. Older entries are kept in the archive, which opens on weekday mornings, and copies can be "
    "ordered at the front desk for a small fee. Please do not write on these sheets, or take them from the room."
)

# These ask for short answers, so that a model that knows how to stop does so soon.
FREE_CHATS = [
    chat("What is the capital of France? Answer in one sentence."),
    chat("Give me one word that means the opposite of hot."),
    chat("What is two plus two?", "Two plus two is four.", "Is the Sun a star? Answer yes or no."),
    chat("What is the capital of Italy?", "The capital of Italy is Rome.", "What is the capital of Spain?"),
]

# What no format resembles: it sets the level against which an imprint is read.
ORDINARY_TEXT = """\
Rivers carry sediment to the sea, where it settles over many years and slowly turns to rock. Name three of them.
Why is the sky blue? Air scatters blue light more than red light.

# Notes: <b>Price</b> - $5 [sold]
Can you write a short poem about the winter? Snow on the roof, and smoke in the air.

def total(prices): return sum(prices) + 1
Rewrite this sentence so that it sounds more formal: we got the parcel late, and it was broken.
The parcel arrived late and had been damaged.

List what to pack for a day in the hills.
- Water
- A map and a compass
- Two sandwiches

Is this review positive or negative? "The film was far too long, though I liked the music." Mostly negative.
Convert 18 kilometres to miles. About 11.2 miles.
Dear Ms. Okafor,
Thank you for your letter of 3 May. We will repair the heating on Tuesday, between nine and noon.

Explain the difference between weather and climate to a child. Weather is what happens outside today, and \
climate is what usually happens over many years. She closed the door, walked to the station, and took the \
last train home; nobody saw her again until the spring.
"""
