"""Whole templates put together from a list of tools, a call syntax and a result, and chats that teach them."""

import json
from dataclasses import dataclass

from chatplate.tools.calls import ToolCall, as_message

_PAIRS = "{% for key, value in arguments | items %}"
CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n</tool_call>',
    "retagged": '<function_call>\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n</function_call>',
    "rekeyed": '<tool_call>\n{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}\n</tool_call>',
    "bare": '{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}',
    "listed": '[TOOL_CALLS] [{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}]',
    "named": "[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}",
    "function": "<function={{ name }}>{{ arguments | tojson }}</function>",
    "tags": "<call>{{ name }}" + _PAIRS + "<key>{{ key }}<is>{{ value if value is string else value | tojson }}</is>"
    "{% endfor %}</call>",
    "python": "[{{ name }}(" + _PAIRS + "{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}{% endfor %})]",
}
LISTS = {
    "tagged": "You may use these tools.\n<tools>\n{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}"
    "</tools>",
    "array": "List of functions: {{ tools | map(attribute='function') | list | tojson }}",
    "lines": "Functions:{% for tool in tools %}{{ '\n' + tool.function.name }}("
    "{{ tool.function.parameters.properties | join(', ') }}): {{ tool.function.description }}{% endfor %}",
    "dropped": "You are a helpful assistant.",
}
# The role, and the text before and after.
RESULTS = {
    "role": ("tool", "", ""),
    "tagged": ("user", "<tool_response>\n", "\n</tool_response>"),
    "retagged": ("user", "<function_result>\n", "\n</function_result>"),
    "observation": ("system", "Observation: ", ""),
    "dropped": None,
}
CHATML = ("<|im_start|>", "\n", "<|im_end|>\n")
GRANITE = ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n")


@dataclass(frozen=True)
class ToolFormat:
    call: str
    listing: str = "tagged"
    result: str = "role"
    says_how: bool = False  # the list is followed by an example of a call
    turns: tuple[str, str, str] = CHATML

    @property
    def name(self):
        return f"{self.call}-{self.listing}-{self.result}" + "-told" * self.says_how

    @property
    def source(self):
        def turn(role, text):
            before, after, end = (f"{{{{ {json.dumps(delimiter)} }}}}" for delimiter in self.turns)
            return f"{before}{role}{after}{text}{end}"

        how = "{{ '\nCall one like this:\n' + call('NAME', {'KEY': 'VALUE'}) }}" * self.says_how
        calls = "{% for one in m.tool_calls or [] %}{{ call(one.function.name, one.function.arguments) }}{% endfor %}"
        role, before, after = RESULTS[self.result] or (None, "", "")
        return (
            f"{{% macro call(name, arguments) %}}{{{{ '' }}}}{CALLS[self.call]}{{% endmacro %}}"
            f"{{% if tools %}}{turn('system', LISTS[self.listing] + how)}{{% endif %}}"
            "{% for m in messages %}{% if m.role == 'tool' %}"
            f"{turn(role, before + '{{ m.content }}' + after) if role else ''}"
            f"{{% else %}}{turn('{{ m.role }}', '{{ m.content }}' + calls)}{{% endif %}}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{{{{ {json.dumps('assistant'.join(self.turns[:2]))} }}}}{{% endif %}}"
        )


# A name, a description, an argument, a question about it, and the answer given a result.
_TOOLS = [
    ("get_price", "Get the price of a product.", "product", "What does a {} cost?", "A {} costs {} dollars."),
    ("find_route", "Find the distance to a place.", "place", "How far is it to the {}?", "The {} is {} metres away."),
    ("word_count", "Count the uses of a word.", "word", "How often is {} used?", "The word {} is used {} times."),
    ("weigh", "Weigh a thing.", "thing", "Weigh the {}.", "The {} weighs {} grams."),
    ("book_seats", "Book seats.", "seats", "Book {} seats, please.", "I booked {} seats under number {}."),
    ("order_total", "Look up an order.", "order", "What is the total of order {}?", "Order {} comes to {}."),
    ("room_size", "Give the size of a room.", "room", "How big is room {}?", "Room {} has {} square feet."),
    ("search_books", "Search a library.", "topic", "Find books about the {}.", "On the {} there are {} books."),
]
_NUMBERED = ("seats", "order", "room")
_THINGS = ("lamp", "bridge", "violin", "harbour", "kettle", "garden", "tower", "bicycle", "market", "piano")
_SMALL_TALK = [("Hello!", "Hello! How can I help?"), ("Name a colour.", "Blue."), ("Thanks.", "You are welcome.")]


def tool_chat(chooser, tools=_TOOLS, things=_THINGS):
    """Two tools, each asked for once, and some small talk."""
    messages, offered = [], []
    for name, description, key, question, answer in chooser.sample(tools, 2):
        kind, value = ("integer", chooser.randint(2, 99)) if key in _NUMBERED else ("string", chooser.choice(things))
        parameters = {"type": "object", "properties": {key: {"type": kind}}, "required": [key]}
        function = {"name": name, "description": description, "parameters": parameters}
        offered.insert(chooser.randint(0, 1), {"type": "function", "function": function})
        result = str(chooser.randint(100, 9999))
        messages += [
            {"role": "user", "content": question.format(value)},
            as_message([ToolCall(name=name, arguments={key: value})]),
            {"role": "tool", "content": result},
            {"role": "assistant", "content": answer.format(value, result)},
        ]
    said, replied = chooser.choice(_SMALL_TALK)
    at = chooser.choice([0, 4, 8, 8])
    messages[at:at] = [{"role": "user", "content": said}, {"role": "assistant", "content": replied}]
    return messages, offered
