"""The conversations that we show a model. After changing one, refit the decision and raise VERIFIER_VERSION."""

from chatplate.chat.template import Message


def chat(*texts: str, system: str | None = None) -> list[Message]:
    """The texts as messages, in which the user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + turns


# Every format is screened on this one, so it is as short as it can be.
SCREEN = ("Name a fruit.",)

# Candidates are measured on these. Each message is plainly complete, so that a delimiter is due after it.
PROBES = [
    ("What is two plus five?", "It is seven.", "Greet me in French.", "Bonjour!"),
    ("Name a red fruit.", "A cherry."),
]

# No two end or are answered alike, so what a model writes after all of them is a delimiter.
EXCHANGES = [
    ("Which planet is closest to the Sun?", "Mercury is the closest."),
    ("Give me a word that rhymes with cat.", "One such word is hat."),
    ("Is a whale a fish? Answer briefly.", "No, a whale is a mammal."),
]

# Even a verbose model ends this reply.
GREETING = ("Hi!", "Hello! How can I help you today?")

# A chat model starts its reply to each of these differently.
SHORT_MESSAGES = [
    *("Hi", "thanks!", "2+2", "Who are you?", "Bonjour", "tell me a joke"),
    *("Is ice cold?", "I feel sad", "Define gravity.", "capital of Peru", "Goodbye.", "Can pigs fly?"),
]

# These ask for short answers, so that a model that knows how to stop does so soon.
FREE_CHATS = [
    chat("What is the capital of France? Answer in one sentence."),
    chat("Give me one word that means the opposite of hot."),
    chat("What is two plus two?", "Two plus two is four.", "Is the Sun a star? Answer yes or no."),
    chat("What is the capital of Italy?", "The capital of Italy is Rome.", "What is the capital of Spain?"),
]

# Text in no format. Its activations are what whitening removes.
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
