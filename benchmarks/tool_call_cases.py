"""Everyday questions for a few small tools, in words that are not the tools' own. They are model-labelled."""

from benchmarks.bfcl import Case
from chatplate.tools.schemas import Tool


def _tool(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(types)})


_ASKED = [
    (_tool("get_weather", "Get the weather in a city.", city="string"), "Is it raining in Bergen?", "Weather in Lima?"),
    (_tool("multiply", "Multiply two numbers.", a="number", b="number"), "What is 12 times 7?", "Multiply 3 by 9."),
    (_tool("set_timer", "Start a timer.", minutes="integer"), "Remind me in 20 minutes.", "Set a 5 minute timer."),
    (_tool("stock_price", "Get a share's price.", ticker="string"), "How is MSFT trading?", "Price of Apple stock?"),
    (_tool("play_song", "Play a song.", title="string"), "Put on Yesterday by the Beatles.", "Play Clair de Lune."),
    (_tool("current_time", "Tell the time now."), "What time is it?", "Tell me the current time."),
    (_tool("send_email", "Send an email.", to="string", body="string"), "Tell kim@example.org that I am late.",
     "Email lee@example.org to say thanks."),
    (_tool("track_order", "Find where an order is.", order_id="string"), "Has my parcel A1234 shipped?",
     "Where is order 5531?"),
]  # fmt: skip
_UNRELATED = [
    *("Hello there!", "Thanks, that is all.", "Who painted the Mona Lisa?", "What is the capital of Peru?"),
    *("Write a haiku about autumn.", "Why is the sky blue?", "Tell me a joke.", "Who was Napoleon?"),
    *("How do I boil an egg?", "Translate 'dog' into French.", "How many legs has a spider?", "What is a noun?"),
    *("Name 3 fruits.", "Is Pluto a planet?", "When did Rome fall?", "How are you?"),
]


def everyday():
    """For each question that needs a call there is one that does not. Half have one tool, and half three."""
    cases = []
    for index, (tool, *questions) in enumerate(_ASKED):
        for turn, question in enumerate(questions):
            tools = [_ASKED[(index + step) % len(_ASKED)][0] for step in ((0,), (-1, 0, 2))[(index + turn) % 2]]
            cases += [Case(question, tools, [{tool.name: {}}]), Case(_UNRELATED[2 * index + turn], tools, [])]
    return cases
